apiVersion: v2
name: kvferry
description: A KV cache that vLLM and SGLang replicas share, with a leader and a standby.
type: application
version: 0.2.0
appVersion: 0.2.0
# Sidecar containers, which start before the engine and stop after it, need this version.
kubeVersion: ">=1.29.0-0"
