"""Runs a vLLM engine, and calls its methods as lines of JSON on standard input ask.

remote_engine.py starts this script with vLLM's own Python.
"""

import contextlib
import hashlib
import json
import os
import pkgutil
import sys
import threading
from dataclasses import replace
from unittest import mock

from tests.vllm import without_torchvision


class Engine:
    """The calls that tests can make on the engine, and the faults that they can inject."""

    def __init__(self, only_token=None, needs_torchvision=False, **options):
        """With `only_token`, that token is sampled at every step, whatever its probability."""
        self._allowed_tokens = only_token and [only_token]
        if needs_torchvision:
            without_torchvision.install()
        if worker_class := options.get("worker_cls"):
            pkgutil.resolve_name(worker_class)  # A stand-in must be imported before vLLM.
        from vllm import LLM

        # The tests' builds of vLLM have only the AVX2 kernels.
        sys.modules["torch"].cpu._is_avx512_bf16_supported = lambda: False
        with _large_dummy_weights():
            self.llm = LLM(**options)
        self._outputs = {}
        self._faults = contextlib.ExitStack()

    def file_of(self, module):
        return sys.modules[module].__file__

    def add(self, name, tokens, new=8, params=None, salt=None, lora=None):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        extra = {"kv_transfer_params": params} if params else None
        greedy = SamplingParams(
            temperature=0,
            max_tokens=new,
            ignore_eos=True,
            logprobs=0,
            extra_args=extra,
            allowed_token_ids=self._allowed_tokens,
        )
        prompt = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
        self.llm.llm_engine.add_request(
            name, prompt, greedy, lora_request=lora and LoRARequest(*lora)
        )
        self._outputs[name] = None

    def step(self, count=1):
        """Run some steps, and return the requests that have not finished."""
        for _ in range(count):
            for output in self.llm.llm_engine.step():
                if output.finished:
                    [text] = output.outputs
                    self._outputs[output.request_id] = {
                        "tokens": list(text.token_ids),
                        "logprob": text.cumulative_logprob,
                        "cached": output.num_cached_tokens,
                        "params": output.kv_transfer_params,
                    }
        return [name for name, output in self._outputs.items() if output is None]

    def finish(self):
        while None in self._outputs.values():
            self.step()
        outputs, self._outputs = self._outputs, {}
        return outputs

    def abort(self, name):
        self.llm.llm_engine.abort_request([name])
        del self._outputs[name]

    def reset(self, connector=True):
        return self.llm.reset_prefix_cache(reset_connector=connector)

    def sleep_and_wake(self):
        self.llm.sleep(0, mode="keep")
        self.llm.wake_up()

    def sleep(self, **options):
        self.llm.sleep(1, **options)

    def wake_up(self):
        self.llm.wake_up()

    # The methods below need the scheduler to be in this process.

    @property
    def _scheduler(self):
        return self.llm.llm_engine.engine_core.engine_core.scheduler

    def status(self):
        scheduler = self._scheduler
        self.step()
        pool = scheduler.kv_cache_manager.block_pool
        return {
            "held": pool.num_gpu_blocks - 1 - pool.get_num_free_blocks(),
            "requests": len(scheduler.requests),
            "loading": sum(
                r.status.name == "WAITING_FOR_REMOTE_KVS" for r in scheduler.requests.values()
            ),
            "preempted": sum(r.num_preemptions for r in scheduler.requests.values()),
            "connected": bool(scheduler.connector and _connection_of(scheduler).cache),
        }

    def scramble(self):
        """Overwrite the KV cache, so that no output is right thanks to an earlier request."""
        assert self.reset(connector=False)
        self.llm.collective_rpc(_scramble)

    def layers(self):
        """Return the connector's `Layers`, with only a count in place of each list."""
        layers = vars(self._scheduler.connector._scheduler_side._layers)
        return {name: len(v) if isinstance(v, list) else v for name, v in layers.items()}

    def evict_states(self):
        """Evict and overwrite the recurrent states in vLLM's prefix cache, and count them."""
        from vllm.v1.core.kv_cache_utils import get_group_id

        pool = self._scheduler.kv_cache_manager.block_pool
        groups = self._scheduler.connector._scheduler_side._layers.groups
        states = [
            block.block_id
            for block in pool.blocks
            if block.block_hash and groups[get_group_id(block.block_hash)].manager == "MambaManager"
        ]
        pool.evict_blocks(set(states))
        self.llm.collective_rpc(_scramble, args=(states,))
        return len(states)

    def kv_digests(self, name):
        """Return a digest of each of a running request's blocks, in its first layer group."""
        [request] = [each for each in self._scheduler.requests if each.startswith(name)]
        blocks = self._scheduler.kv_cache_manager.get_block_ids(request)[0]
        return self.llm.collective_rpc(_digest_blocks, args=(blocks,))[0]

    def swap_heads(self):
        """Swap two ranks' KV, and so their heads, as a control for the tests of re-splitting."""
        self.llm.collective_rpc(_swap_heads)

    def index_bytes(self, tokens):
        """Return, in hex, what `stand_in_worker` writes in a sparse index after these tokens."""
        return self.llm.collective_rpc("index_bytes", args=(tokens,))[0].hex()

    def skip_loads(self, skip):
        """Make loads report success without copying, as a control for the tests of hits."""
        from kvferry import PLACEHOLDER, Lease

        load = self.__dict__.setdefault("_load", Lease.load)

        def pretend(lease, tables, **options):
            return load(lease, [[PLACEHOLDER] * len(table) for table in tables], **options)

        Lease.load = pretend if skip else load

    def handoff_id(self, params):
        from kvferry_vllm.handoff import Handoff

        return Handoff(**params["kvferry"]).id

    # Each of these faults lasts until `clear_faults`.

    def damage_loads(self, layer_group):
        """Make each load leave out its last block of one layer group, which stays scrambled."""
        from kvferry import PLACEHOLDER, Lease

        def load(lease, tables, real_load=Lease.load, **options):
            tables[layer_group][options["end_block"] - 1] = PLACEHOLDER
            return real_load(lease, tables, **options)

        self._faults.enter_context(mock.patch.object(Lease, "load", load))

    def damage_takes(self):
        """Make each take leave out its first block, which stays scrambled."""
        from kvferry import Blocks, Client

        def take(client, name, target, *, places, real_take=Client.take):
            rest = Blocks(target.pool, target.ids[1:], target.group)
            return real_take(client, name, rest, places=places[1:])

        self._faults.enter_context(mock.patch.object(Client, "take", take))

    def hang_files(self, folder):
        """Make stat calls in the folder hang, and fail if the scheduler's thread makes one."""
        recovered, stat = threading.Event(), os.stat

        def hanging_stat(path, **options):
            if str(path).startswith(folder):
                assert threading.current_thread() is not threading.main_thread()
                recovered.wait()
            return stat(path, **options)

        self._faults.enter_context(mock.patch("os.stat", hanging_stat))
        self._faults.callback(recovered.set)

    def refuse_lookups(self):
        from kvferry import LimitExceeded

        refusal = mock.patch("kvferry.Cache.lookup", side_effect=LimitExceeded("leases"))
        self._lookup = self._faults.enter_context(refusal)

    def refused_lookups(self):
        return self._lookup.call_count

    def limit_cache_calls(self, blocks):
        from kvferry import Cache
        from kvferry.validation import limits

        limit = replace(limits.BLOCKS_PER_CACHE_CALL, maximum=blocks)
        self._faults.callback(self._reopen_cache)
        self._faults.enter_context(mock.patch.object(limits, "BLOCKS_PER_CACHE_CALL", limit))
        counted = mock.patch.object(Cache, "store", autospec=True, side_effect=Cache.store)
        self._store = self._faults.enter_context(counted)
        self._reopen_cache()

    def stores(self):
        return self._store.call_count

    def _reopen_cache(self):
        _connection_of(self._scheduler).on_error(TimeoutError("the test says so"))

    def clear_faults(self):
        self._faults.close()


def _connection_of(scheduler):
    return scheduler.connector._scheduler_side._connection


def _attached_tensors():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group()._worker_side._attachment._tensors


def _scramble(worker, blocks=slice(None)):
    for tensor in _attached_tensors():
        tensor[blocks] = 0x3F  # As a float of either width, this byte repeated is about 0.75.


def _swap_heads(worker):
    import torch
    from vllm.distributed.parallel_state import get_tp_group

    for tensor in _attached_tensors():
        both = [torch.empty(tensor.shape, dtype=torch.uint8) for _ in range(2)]
        torch.distributed.all_gather(both, tensor.contiguous(), group=get_tp_group().cpu_group)
        tensor.copy_(both[1 - get_tp_group().rank_in_group])


def _digest_blocks(worker, blocks):
    rows = (b"".join(t[block].numpy().tobytes() for t in _attached_tensors()) for block in blocks)
    return [hashlib.sha256(row).hexdigest() for row in rows]


def _large_dummy_weights():
    """Make dummy weights large enough for the KV to show in the log-probabilities."""
    from vllm.model_executor.model_loader import dummy_loader

    def initialize(tensor, *_, **__):
        import torch

        values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()))
        tensor.data.copy_(values * 0.2 + (tensor.dim() == 1))

    return mock.patch.object(dummy_loader, "initialize_single_dummy_weight", initialize)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    engine = Engine(**json.loads(sys.argv[1]))
    print("null", file=answers)
    for line in sys.stdin:
        method, arguments, options = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments, **options)), file=answers)
