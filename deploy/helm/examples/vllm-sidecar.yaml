# vLLM with workers in each of its pods. docs/kubernetes.md is the guide.
workers:
  placement: sidecar
  # This must equal the engine's tensor-parallel size.
  ranks: 1
  gpu: true
  hostSize: 32Gi

engine:
  image: kvferry-vllm:local
  env:
    MODEL: Qwen/Qwen3-0.6B
  command: [vllm, serve]
  args:
    - $(MODEL)
    - --tensor-parallel-size=1
    - --enable-prompt-tokens-details
    - --kv-transfer-config
    - >-
      {"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry_vllm", "kv_role": "kv_both",
      "kv_load_failure_policy": "recompute", "kv_connector_extra_config": {$(CONNECTOR_SETTINGS)}}
  resources:
    limits: {nvidia.com/gpu: 1}
