"""How fast SGLang reads pages from kvferry, beside its own file backend on a RAM disk."""

import contextlib
import importlib
import importlib.util
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kvferry import ChecksumMismatch
from kvferry.daemon.settings import StartupError
from kvferry_bench.baselines.memcpy import Memcpy
from kvferry_bench.errors import CheckFailed
from kvferry_bench.measurement.figure import Figure
from kvferry_bench.measurement.timing import interleaved_medians, wall_seconds
from kvferry_bench.scratch import scratch_folder
from kvferry_bench.sglang_server import SglangServer, download, storage_flags
from kvferry_bench.suites.config import COPY_THREADS, BenchConfig

_RAM_DISK = Path("/dev/shm")
# A page of 64 tokens then has 2 MiB, as on one of four ranks of Llama-3-8B.
_LAYERS, _HEADS, _PAGE_BYTES = 32, 2, 2 << 20
_BATCHES = 4


def measure(config: BenchConfig) -> Iterator[Figure]:
    """Yield the bandwidth through the backends' interface, and then a real engine's wait."""
    if not importlib.util.find_spec("sglang"):
        raise StartupError("--sglang needs SGLang: install kvferry in SGLang's Python environment")
    batch_pages, prompt_tokens, rounds = (4, 512, 1) if config.quick else (128, 2048, 11)
    yield from _measure_reads(batch_pages, rounds)
    yield _measure_prefetch(download(str(config.sglang_model)), prompt_tokens, rounds)


def _measure_reads(batch_pages: int, rounds: int) -> Iterator[Figure]:
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile, PoolTransfer

    from kvferry_bench.sglang_pools import attention_pool, slots_of, start_backend

    pages, chosen = _BATCHES * batch_pages, random.Random(0)
    pool = attention_pool(pages, _LAYERS, _HEADS)
    pool.kv_buffer.normal_()
    batches = [[f"{n}-{page}" for page in range(batch_pages)] for n in range(_BATCHES)]
    own = [slots_of(range(n * batch_pages, (n + 1) * batch_pages)) for n in range(_BATCHES)]
    first_batch = pool.kv_buffer[:, own[0]]
    settings = {
        "model_id": "benchmark",
        "host_size": 2 * (pages + 1) * _PAGE_BYTES,
        "worker": {"copy_threads": COPY_THREADS},
    }
    with scratch_folder(_RAM_DISK) as folder, contextlib.ExitStack() as cleanup:
        backend = importlib.import_module("kvferry_sglang").KvferryStorage
        ours = start_backend(backend, {"kv": pool}, settings)
        cleanup.callback(ours.close)
        files = start_backend(HiCacheFile, {"kv": pool}, {"file_storage_path": folder})

        def read_files(keys: list[str], slots: Any) -> Any:
            return files.batch_get_v2([PoolTransfer("kv", slots, keys=keys)])["kv"]

        def bandwidth(read: Callable[[list[str], Any], list[bool]], batch: int | None) -> float:
            keys = chosen.choice(batches) if batch is None else batches[batch]
            slots, results = slots_of(chosen.sample(range(pages), batch_pages)), []
            seconds = wall_seconds(lambda: results.extend(read(keys, slots)))
            if not all(results) or (batch == 0 and not pool.kv_buffer[:, slots].equal(first_batch)):
                raise ChecksumMismatch("a backend did not give back the pages that it was given")
            return batch_pages * _PAGE_BYTES / seconds / 1e9

        for keys, slots in zip(batches, own, strict=True):
            ours.batch_set_v1(keys, slots)
            files.batch_set_v2([PoolTransfer("kv", slots, keys=keys)])
        reads = ours.batch_get_v1, read_files
        for read in reads:
            bandwidth(read, batch=0)
        memcpy = Memcpy(pages * _PAGE_BYTES, COPY_THREADS)
        timed = (partial(bandwidth, read, None) for read in reads)
        value, from_files, copied = interleaved_medians(rounds, *timed, memcpy.bandwidth)
    name = f"reading {batch_pages} pages of 2 MiB"
    yield Figure(name, value, "GB/s", "file backend", from_files, at_least=3)
    yield Figure(name, value, "GB/s", "memcpy", copied, at_least=0.7)


def _measure_prefetch(model: str, prompt_tokens: int, rounds: int) -> Figure:
    """Return the time that SGLang says a request has waited for its prefetch."""
    # SGLang always computes a prompt's last token.
    prompt = random.Random(0).choices(range(10, 500), k=prompt_tokens + 1)

    def prefetch_ms(server: SglangServer) -> float:
        server.flush_cache()
        facts = server.generate(prompt)["meta_info"]
        if facts["cached_tokens"] != prompt_tokens:
            raise CheckFailed(f"SGLang hit {facts['cached_tokens']} of {prompt_tokens} tokens")
        return float(facts["storage_prefetch_wait"]) * 1000

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder(_RAM_DISK))
        flags = {"max_total_tokens": 2 * prompt_tokens, "sleep_on_idle": True}
        servers = [
            stack.enter_context(SglangServer(model, storage | flags))
            for storage in (storage_flags(), storage_flags("file", file_storage_path=folder))
        ]
        for server in servers:
            server.generate(prompt)
        value, baseline = interleaved_medians(rounds, *(partial(prefetch_ms, s) for s in servers))
    return Figure(f"a prefetch of {prompt_tokens:,} tokens", value, "ms", "file backend", baseline)
