"""The backend's interface, with SGLang's real host pools and real daemons, but no engine."""

import contextlib

import pytest
import sglang
import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolTransfer,
)
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from kvferry import FormatMismatch, InvalidRequest, Unsupported
from kvferry_bench.sglang_pools import attention_pool, slots_of, start_backend
from kvferry_sglang import KvferryStorage, versions
from tests.support import disk, frozen, restart, wait_until

PAGES = 16
KEYS = [f"page {number}" for number in range(PAGES)]
SHARED = {"pin_memory": False, "allocator_type": "shm"}
TRAILING = PoolHitPolicy.TRAILING_PAGES


def attention(layout="page_first", layers=3):
    return attention_pool(PAGES, layers, 2, layout)


def latent(layout="page_first"):
    layer = torch.zeros(64, 1, 576, dtype=torch.bfloat16)
    k, v = (torch.zeros(3, 1, 64, 1, width, dtype=layer.dtype) for width in (512, 64))
    no_index = {"index_k": None, "index_scales": None, "index_layer_indices": (), "index_width": 0}
    split = info.MLASplitBuffers(k=k, v=v, k_width=512, v_width=64, **no_index)
    on_device = info.MLABufferInfo(
        buffers=split if layout.endswith("kv_split") else (layer,) * 3,
        data_ptrs=torch.tensor([layer.data_ptr()] * 3, dtype=torch.uint64),
        layer_indices=(0, 1, 2),
        device_layer_num=3,
        page_size=64,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        kv_cache_dim=576,
        dtype=layer.dtype,
        device=layer.device,
    )
    layers = {"start_layer": 0, "end_layer": 3, "target_layer_num": 3}
    return MLATokenToKVPoolHost(
        on_device, PAGES, 0, 64, layout, device_capacity_tokens=64, **layers, **SHARED
    )


def sparse_index(layout="page_first"):
    on_device = info.IndexKeyBufferInfo(
        page_size=64,
        buffers=(torch.zeros(1, 64 * 132, dtype=torch.uint8),) * 3,
        compress_ratio=1,
        key_layout=info.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES,
    )
    return DSAIndexerPoolHost(
        on_device,
        layer_mapping={0: 0, 1: 1, 2: 2},
        target_device_layer_num=3,
        num_host_pages=PAGES,
        transfer_page_size=64,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.uint8,
        **SHARED,
    )


def state(layout="page_first"):
    on_device = info.MambaStateBufferInfo(
        temporal=torch.zeros(3, 2, 8, 128, 128),
        conv=(torch.zeros(3, 2, 1024, 3, dtype=torch.bfloat16),),
    )
    return MambaPoolHost(on_device, PAGES, 0, device_capacity=1, layout=layout, **SHARED)


def compressed(layout="page_first", page_bytes=37440):
    on_device = [torch.zeros(1, page_bytes, dtype=torch.uint8)] * 3
    return DeepSeekV4PagedHostPool("c4", on_device, page_bytes, PAGES, 64, layout, **SHARED)


def split_page(pool, page):
    """Return a page's tensors in a kv_split layout, for which SGLang has no code of its own."""
    axis = int(pool.layout.startswith("layer"))
    return [buffer.select(axis, page) for buffer in (pool.k_buffer, pool.v_buffer)]


def page_bytes(pool, page):
    """Return a page as SGLang's own code reads it."""
    if pool.layout.endswith("kv_split"):
        return [part.view(torch.uint8).numpy().tobytes() for part in split_page(pool, page)]
    return pool.get_data_page(page * pool.page_size).view(torch.uint8).numpy().tobytes()


def fill(pool, pages=range(PAGES)):
    """Give these pages random bytes through SGLang's own code, and return those."""
    for page in pages:
        if pool.layout.endswith("kv_split"):
            list(map(torch.Tensor.normal_, split_page(pool, page)))
            continue
        data = pool.get_dummy_flat_data_page()
        data.view(torch.uint8).random_(0, 64)
        pool.set_from_flat_data_page(page * pool.page_size, data)
    return [page_bytes(pool, page) for page in pages]


def transfer(pool, name, pages, keys=None, **fields):
    keys = keys or [KEYS[page] for page in pages]
    return PoolTransfer(name, slots_of(pages, pool.page_size), keys=keys, **fields)


@pytest.fixture
def group(new_group, tmp_path):
    return new_group(host_size="64m")


@pytest.fixture
def start(cluster, group):
    """Start backends that share one worker, as the ranks of a machine do."""
    with contextlib.ExitStack() as cleanup:

        def start(pools, settings=(), **config):
            shared = {"leader": cluster.address, "group": group.name, "model_id": "m"}
            storage = start_backend(KvferryStorage, pools, shared | dict(settings), **config)
            cleanup.callback(storage.close)
            return storage

        yield start


LAYOUTS = ["layer_first", "page_first", "page_first_direct"]


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        *(
            (make, each)
            for make in (attention, latent, sparse_index, compressed)
            for each in LAYOUTS
        ),
        (attention, "page_head"),
        (latent, "page_first_kv_split"),
        (latent, "layer_first_kv_split"),
        (state, "page_first"),
        (state, "page_first_direct"),
    ],
)
def test_each_pool_in_each_layout_gets_its_pages_back_and_no_others_change(start, make, layout):
    main, source, target = attention(), make(layout), make(layout)
    writer, reader = (start({"kv": main, "other": pool}) for pool in (source, target))
    written, before = fill(source), fill(target)
    assert writer.batch_set_v2([transfer(source, "other", [3, 0, 15])]) == {"other": [True] * 3}
    wanted = transfer(target, "other", [15, 2, 7, 8], [KEYS[3], KEYS[0], KEYS[15], KEYS[1]])
    assert reader.batch_get_v2([wanted]) == {"other": [True, True, True, False]}
    before[15], before[2], before[7] = written[3], written[0], written[15]
    assert [page_bytes(target, page) for page in range(PAGES)] == before


@pytest.mark.parametrize(
    ("settings", "config", "layout"),
    [
        ({"model_id": "other"}, {}, "page_first"),
        ({}, {"model_name": "model-dtype_float16"}, "page_first"),
        ({}, {"tp_rank": 1}, "page_first"),
        ({}, {"tp_size": 4}, "page_first"),
        ({}, {"pp_rank": 1}, "page_first"),
        ({}, {}, "page_first_direct"),
    ],
)
def test_no_page_reaches_another_model_rank_or_layout(start, settings, config, layout):
    ours = {"tp_size": 2, "pp_size": 2}
    assert start({"kv": attention()}, **ours).batch_set_v1(KEYS[:2], slots_of([0, 1])) == [True] * 2
    other = start({"kv": attention(layout)}, settings, **ours | config)
    assert (other.batch_exists(KEYS), other.batch_get_v1(KEYS[:1], slots_of([0]))) == (0, [False])
    assert start({"kv": attention()}, **ours).batch_exists(KEYS) == 2


def test_latent_pages_are_stored_once_and_states_by_each_rank(start):
    pools = [{"kv": latent(), "mamba": state()} for _ in range(2)]
    ranks = [start(pools[n], tp_rank=n, tp_size=2, is_mla_model=True) for n in range(2)]
    kv, states = fill(pools[0]["kv"]), [fill(each["mamba"]) for each in pools]
    ranks[0].batch_set_v1(KEYS[:4], slots_of(range(4)))
    for rank, own, written in zip(ranks, pools, states, strict=True):
        asked = [PoolTransfer("mamba", keys=["any"], hit_policy=TRAILING)]
        assert rank.batch_exists_v2(KEYS, asked).kv_hit_pages == 0
        rank.batch_set_v2([transfer(own["mamba"], "mamba", [3])])
        assert rank.batch_exists_v2(KEYS, asked).kv_hit_pages == 4
        rank.batch_get_v1(KEYS[:1], slots_of([9]))
        rank.batch_get_v2([transfer(own["mamba"], "mamba", [9], [KEYS[3]])])
        assert (page_bytes(own["kv"], 9), page_bytes(own["mamba"], 9)) == (kv[0], written[3])


def test_only_lengths_that_have_a_state_and_a_whole_window_are_restorable(start):
    pools = {"kv": attention(), "mamba": state(), "swa": attention(layers=1)}
    storage = start(pools)
    storage.batch_set_v1(KEYS[:12], slots_of(range(12)))
    storage.batch_set_v2(
        [
            transfer(pools["mamba"], "mamba", [0, 3, 7, 9, 13]),
            transfer(pools["swa"], "swa", [0, 3, 6, 7, 10, 11, 12, 13]),
        ]
    )
    asked = [
        PoolTransfer("mamba", keys=["any"], hit_policy=TRAILING),
        PoolTransfer("swa", keys=["any"] * 2, hit_policy=TRAILING),
    ]
    found = storage.batch_exists_v2(KEYS, asked)
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (8, [1, 8])
    assert found.extra_pool_hit_pages == {"kv": 12, "mamba": 10, "swa": 12}


def test_a_hit_ends_where_the_sparse_index_ends_also_if_that_is_damaged_later(
    start, new_group, tmp_path
):
    group = new_group(**disk(tmp_path, 1024, 28672))
    pools = {"kv": latent(), "indexer": sparse_index()}
    storage, index = start(pools, {"group": group.name}), fill(pools["indexer"])
    storage.batch_set_v1(KEYS[:8], slots_of(range(8)))
    storage.batch_set_v2([transfer(pools["indexer"], "indexer", range(6))])
    assert storage.batch_exists_v2(KEYS, [PoolTransfer("indexer")]).kv_hit_pages == 6
    with (tmp_path / f"{group.name}.0.data").open("r+b") as file:
        file.seek(file.read().index(index[4][:64]))
        file.write(b"damage")
    read = storage.batch_get_v2([transfer(pools["indexer"], "indexer", range(6))])
    assert read == {"indexer": [True] * 4 + [False] * 2}
    assert storage.batch_exists_v2(KEYS, [PoolTransfer("indexer")]).kv_hit_pages == 4


def test_a_main_pool_without_bytes_hits_as_far_as_the_other_pools_do(start):
    pools = {
        "kv": LogicalHostPool(PAGES * 64, 64),
        "c4": compressed(),
        "c128": compressed(page_bytes=1728),
    }
    storage, asked = start(pools), [PoolTransfer("c4"), PoolTransfer("c128")]
    assert storage.batch_set_v1(KEYS, slots_of(range(PAGES))) == [True] * PAGES
    assert (storage.batch_exists(KEYS), storage.batch_exists_v2(KEYS, asked).kv_hit_pages) == (0, 0)
    storage.batch_set_v2([transfer(pools[n], n, range(k)) for n, k in (("c4", 5), ("c128", 3))])
    assert storage.batch_exists_v2(KEYS, asked).kv_hit_pages == 3


def test_a_draft_pool_that_is_registered_later_is_cached_for_each_rank(start):
    ranks = [start({"kv": latent()}, tp_rank=n, tp_size=2, is_mla_model=True) for n in range(2)]
    draft = attention(layers=1)
    for rank in ranks:
        rank.register_mem_host_pool_v2(draft, "draft")
    written = fill(draft)
    ranks[1].batch_set_v2([transfer(draft, "draft", [0])])
    reads = [rank.batch_get_v2([transfer(draft, "draft", [5], KEYS[:1])]) for rank in ranks]
    assert (reads, page_bytes(draft, 5)) == ([{"draft": [False]}, {"draft": [True]}], written[0])


def test_with_prefix_keys_a_prompts_first_pages_are_evicted_last(start, new_group):
    pool = attention()
    small = new_group(host_size=8 * len(page_bytes(pool, 0)))
    storage = start({"kv": pool}, {"group": small.name})
    for first in (0, 4):
        before = HiCacheStorageExtraInfo(prefix_keys=KEYS[:first])
        storage.batch_set_v1(KEYS[first : first + 4], slots_of(range(4)), before)
    storage.batch_set_v1(["new", "newer"], slots_of([0, 1]))
    assert storage.batch_exists(KEYS) == 6


def test_a_clear_that_kvferry_misses_is_made_up_for_before_the_next_hit(start, group):
    storage = start({"kv": attention()}, {"timeout": 0.3})
    storage.batch_set_v1(KEYS[:2], slots_of([0, 1]))
    restart(group.workers[0])
    wait_until(lambda: all(storage.batch_set_v1(KEYS[:2], slots_of([0, 1]))))
    with frozen(group.workers[0]):
        assert storage.batch_get_v1(KEYS[:1], slots_of([0])) == [False]
        storage.clear()
    assert group.state().cache.tiers["host"].used == 2
    wait_until(lambda: all(storage.batch_set_v1(["new"], slots_of([0]))))
    assert storage.batch_exists(KEYS) == 0


def test_each_sample_is_given_to_sglang_once(start):
    storage = start({"kv": attention()})
    storage.batch_set_v1(KEYS[:3], slots_of(range(3)))
    storage.batch_get_v1(KEYS[:5], slots_of(range(5)))
    first, second = storage.get_stats(), storage.get_stats()
    assert (first.backup_pgs, first.prefetch_pgs, second.prefetch_pgs) == ([3], [3], [])
    assert min(*first.backup_bandwidth, *first.prefetch_bandwidth) > 0


def test_slots_that_are_not_whole_pages_are_refused(start):
    storage = start({"kv": attention()})
    for slots in (slots_of([0]) + 1, slots_of([0, 1]), slots_of([0])[:-1]):
        with pytest.raises(InvalidRequest, match="not 1 whole pages"):
            storage.batch_set_v1(KEYS[:1], slots)


@pytest.mark.parametrize(
    ("settings", "config", "error", "cause"),
    [
        ({}, {"attn_cp_size": 2}, Unsupported, "--attn-cp-size"),
        ({}, {"tp_lcm_size": 8}, Unsupported, "tp_lcm_size"),
        ({"interface_v1": 0}, {}, Unsupported, "interface_v1"),
        ({"model_id": None}, {}, Unsupported, "model_id"),
        ({"send_tokens": True}, {}, InvalidRequest, "no tokens"),
        ({"leeder": "x"}, {}, InvalidRequest, "leeder.*It takes"),
        ({"group": "default"}, {}, FormatMismatch, "--ranks 1"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(start, settings, config, error, cause):
    with pytest.raises(error, match=cause):
        start({"kv": attention()}, settings, **config)


def test_a_pool_in_private_memory_is_refused_with_the_cure(start):
    with pytest.raises(Unsupported, match='"allocator": "shm"'):
        start({"kv": attention_pool(PAGES, 1, 1, allocator="default")})


def test_a_later_sglang_is_refused_only_if_a_hook_has_gone(monkeypatch, caplog):
    monkeypatch.setattr(sglang, "__version__", "1.9.0")
    versions.check_version()
    assert "still fits" in caplog.text
    monkeypatch.delattr(KvferryStorage.__base__, "batch_get_v2")
    with pytest.raises(Unsupported, match=r"SGLang 1\.0, and this is 1\.9\.0.*batch_get_v2"):
        versions.check_version()
