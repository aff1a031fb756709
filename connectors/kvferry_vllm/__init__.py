"""kvferry as a KV connector for vLLM. docs/vllm.md says how to use it.

Start at `connector`, which implements vLLM's interface and passes each call to one of two sides:

- `scheduler_side` runs in vLLM's scheduler. It makes every lookup and load, through `stores` every
  store, and through `disaggregation` every handoff between a prefill engine and a decode engine.
- `worker_side` runs in each of vLLM's worker processes. It attaches that process's KV cache to a
  kvferry worker, which does the copying. The two sides talk through the classes in `metadata`.

`layers` says what each kind of layer needs from a hit, and `versions` hides how vLLM's versions
differ. `keys` is for routers, which can import this package without having vLLM. At start-up,
`compatibility` refuses what cannot be cached, `identity` decides which engines may share blocks,
and `memory`, `kv_format` and `shards` describe the KV cache to the worker.

In this package, a *rank* is one of vLLM's worker processes, and a *worker* is kvferry's daemon.
Whatever is not specific to vLLM, such as reconnecting and fencing, is in `kvferry_engine`.
"""

from kvferry_engine.identity.adapters import adapter_identity
from kvferry_engine.logs import use_logger
from kvferry_vllm.keys import build_prompt


def __getattr__(name: str) -> type:
    """Import the connector, and with it vLLM, only when vLLM asks for it."""
    if name != "KvferryConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvferry_vllm.versions import check_version

    # vLLM sets up handlers only for the loggers below its own.
    use_logger("vllm.kvferry")
    # In a version that does not fit, the next import would fail with a far less helpful error.
    check_version()
    from kvferry_vllm.connector import KvferryConnector

    globals()[name] = KvferryConnector
    return KvferryConnector


__all__ = ["KvferryConnector", "adapter_identity", "build_prompt"]
