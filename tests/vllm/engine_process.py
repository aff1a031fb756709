"""Runs a vLLM engine, and calls its methods as lines of JSON on standard input ask.

remote_engine.py starts this script with vLLM's own Python.
"""

import contextlib
import json
import os
import sys
import threading
from dataclasses import replace
from unittest import mock


class Engine:
    """The calls that tests can make on the engine, and the faults that they can inject."""

    def __init__(self, **options):
        from vllm import LLM

        self.llm = LLM(**options)
        self._outputs = {}
        self._faults = contextlib.ExitStack()

    def add(self, name, tokens, new=8, params=None, salt=None, lora=None):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        extra = {"kv_transfer_params": params} if params else None
        greedy = SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, logprobs=0, extra_args=extra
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

    # The methods below need the scheduler to be in this process.

    def status(self):
        scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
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
        """Return the length of the cache's blocks, and its numbers of layer groups and vLLM's."""
        layers = self.llm.llm_engine.engine_core.engine_core.scheduler.connector._scheduler_side._layers
        return {
            "block_tokens": layers.block_tokens,
            "cache_groups": len(layers.cache_groups),
            "groups": [(group.manager, group.block_tokens) for group in layers.groups],
        }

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
        scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        _connection_of(scheduler).on_error(TimeoutError("the test says so"))

    def clear_faults(self):
        self._faults.close()


def _connection_of(scheduler):
    return scheduler.connector._scheduler_side._connection


def _scramble(worker):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    # As a float of either width, this byte repeated is about 0.75.
    for blocks in get_kv_transfer_group()._worker_side._attachment._tensors:
        blocks.fill_(0x3F)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    engine = Engine(**json.loads(sys.argv[1]))
    print("null", file=answers)
    for line in sys.stdin:
        method, arguments, options = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments, **options)), file=answers)
