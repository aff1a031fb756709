"""kvferry as vLLM's KV connector; see docs/vllm.md."""

from kvferry_vllm.connector import KvferryConnector

__all__ = ["KvferryConnector"]
