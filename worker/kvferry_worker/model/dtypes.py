"""The data types that a KV cache can have, and the one that a config implies."""

from kvferry_worker.model import config_keys
from kvferry_worker.model.config import Config

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1}
_DTYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "fp8_e4m3",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}


def parse_dtype(name: str) -> str:
    """Return the canonical name of a dtype, such as "float16" for "half" or "torch.float16"."""
    dtype = name.strip().lower().removeprefix("torch.")
    dtype = _DTYPE_ALIASES.get(dtype, dtype)
    if dtype not in DTYPE_BYTES:
        raise ValueError(f"the dtype {name!r} is unknown; use one of {', '.join(DTYPE_BYTES)}")
    return dtype


def default_dtype(config: Config) -> str:
    """Return the cache's dtype according to the config, for use when --dtype is auto."""
    names = "quantization_config", "compression_config"
    quantization = [section.get(name) for section in (config.whole, config.keys) for name in names]
    for entry in config_keys.active_entries(quantization, ()):
        if entry.key in ("kv_cache_scheme", "kv_cache_quant_algo") and config_keys.is_set(entry):
            raise ValueError(
                f"{entry.key} lets an engine quantize the cache; give the cache's dtype as --dtype"
            )
    if config.dtype is None:
        raise ValueError("the config has no dtype or torch_dtype; give --dtype")
    return str(config.dtype)
