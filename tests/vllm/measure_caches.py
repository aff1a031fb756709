"""Reports the KV cache that vLLM plans for each of several models. It is run by vLLM's own Python.

Standard input has a JSON object of cases by name, each a config's folder and engine options.
Standard output gets what vLLM planned for each, or the traceback of its refusal.
"""

import json
import os
import sys
import traceback

_KINDS = {
    "FullAttentionManager": "full attention",
    "SlidingWindowManager": "sliding window",
    "MambaManager": "recurrent state",
}


def measure(folder, options):
    from tests.vllm import model_specs  # Importing vLLM writes to standard output.

    config, layers = model_specs.layer_specs(folder, **options)
    _, cache = model_specs.plan_cache(config, layers)
    groups = [
        {
            "kind": _KINDS[group.manager_cls.__name__],
            "layers": len(group.layer_names),
            "block_tokens": group.block_size,
            "window_tokens": getattr(group.manager_config.params, "sliding_window", 0),
            "used_bytes": group.page_size_bytes,
        }
        for group in cache.kv_cache_groups
    ]
    [pool_bytes] = {tensor.size for tensor in cache.kv_cache_tensors}
    return {
        "block_bytes": pool_bytes // cache.num_blocks,
        "layer_groups": groups,
        "whole_config": config.model_config.hf_config.to_json_string(use_diff=False),
    }


if __name__ == "__main__":
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    results = {}
    for name, case in json.load(sys.stdin).items():
        try:
            results[name] = measure(*case)
        except Exception:  # noqa: BLE001
            results[name] = {"error": traceback.format_exc()}
    with answer:
        json.dump(results, answer)
