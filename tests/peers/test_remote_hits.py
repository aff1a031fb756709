"""Remote hits: a lookup in one group finds blocks in another group's cache."""

import pytest

from kvferry import PLACEHOLDER, Client, FullAttention, SlidingWindow
from kvferry_engine.local_cluster import LocalCluster
from tests.support import BLOCK_BYTES, POOLS, PORT, disk, restart, start_groups, wait_until


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    shared = POOLS | PORT
    settings = {
        "a": shared | disk(tmp_path_factory.mktemp("disk")),
        "b": shared,
        "c": shared,
        "closed": POOLS,
        "tuned": shared | {"model_id": "other weights"},
        "apart": shared | {"sharing_domain": "blue"},
    }
    with LocalCluster() as cluster, Client(cluster.address) as client:
        yield dict(zip(settings, start_groups(cluster, client, 1, **settings), strict=True))


@pytest.fixture
def caches(groups):
    yield {name: group.open_cache(reset=True) for name, group in groups.items()}
    for group in groups.values():
        group.assert_drained()


PROMPT = [bytes([n]) * 16 for n in range(1, 7)]


def store(group, cache, positions):
    """Store those blocks of PROMPT, and return the bytes of each."""
    [data] = group.fill("device", range(6))
    cache.store(PROMPT, [p if p in positions else PLACEHOLDER for p in range(6)]).result()
    return [data[p * BLOCK_BYTES :][:BLOCK_BYTES] for p in range(6)]


def load(group, cache):
    with cache.lookup(PROMPT).result() as lease:
        assert lease.load(range(10, 16)).result().good_tokens == lease.tokens
    return [group.read("device", [10 + p])[0] for p in range(lease.blocks)]


def test_a_hit_is_made_of_what_is_local_and_then_of_what_others_have(groups, caches):
    a, b, c = (
        store(groups[name], caches[name], positions)
        for name, positions in {"a": [0, 1, 2, 3], "b": [3, 4], "c": [0, 2]}.items()
    )
    before = groups["c"].state().cache.borrowed_blocks
    assert load(groups["c"], caches["c"]) == [c[0], a[1], c[2], a[3], b[4]]
    assert groups["c"].state().cache.borrowed_blocks - before == 4


def test_nothing_is_shared_with_another_format_or_with_a_group_that_has_no_port(groups, caches):
    for name in ("closed", "tuned"):
        store(groups[name], caches[name], range(6))
    assert load(groups["a"], caches["a"]) == []
    for name in ("closed", "tuned"):
        caches[name].reset().result()
    store(groups["a"], caches["a"], range(6))
    assert load(groups["closed"], caches["closed"]) == load(groups["tuned"], caches["tuned"]) == []
    windowed = groups["b"].open_cache(layer_groups=[SlidingWindow(8)], reset=True)
    assert load(groups["b"], windowed) == []


def test_nothing_is_shared_with_another_sharing_domain(groups, caches):
    store(groups["a"], caches["a"], range(6))
    assert load(groups["apart"], caches["apart"]) == []
    error = groups["a"].send("device", [0], groups["apart"], "device", [0]).exception()
    assert (error.reason, error.metadata["field"]) == ("FORMAT_MISMATCH", "sharing_domain")
    assert groups["apart"].state().sharing_domain == "blue"


def test_a_router_learns_what_each_group_has_itself_and_changes_nothing(groups, caches):
    for name, positions in {"a": range(6), "b": [0, 1, 3], "closed": [0], "tuned": [0]}.items():
        store(groups[name], caches[name], positions)
    client, before = groups["a"].client, groups["b"].state().cache
    assert client.locate(PROMPT, group="c").result() == {"a": 24, "b": 8, "c": 0, "closed": 4}
    assert client.locate(PROMPT, group="tuned").result() == {"tuned": 4}
    assert groups["b"].state().cache == before


def test_the_blocks_of_a_remote_hit_are_not_evicted(groups, caches):
    data = store(groups["b"], caches["b"], range(6))
    with caches["c"].lookup(PROMPT).result() as lease:
        for n in range(4):
            caches["b"].store(caches["b"].prompt(range(4 * 40), salt=str(n)), [5] * 40).result()
        lease.load(range(6)).result()
    assert groups["c"].read("device", range(6)) == [b"".join(data)]


def test_a_source_cache_that_is_reset_leaves_the_local_part_good(groups, caches):
    store(groups["b"], caches["b"], range(6))
    own = store(groups["c"], caches["c"], [0, 1])
    with caches["c"].lookup(PROMPT).result() as lease:
        caches["b"].reset().result()
        store(groups["b"], caches["b"], range(6))
        error = lease.load(range(10, 16)).exception()
    assert (lease.tokens, error.reason, error.good_tokens) == (24, "BLOCK_EMPTY", 8)
    assert groups["c"].read("device", [10, 11]) == [b"".join(own[:2])]


def test_only_what_a_window_needs_is_pinned_and_loaded(groups, caches):
    layers = [FullAttention(), SlidingWindow(8)]
    b, c = (groups[name].open_cache(layer_groups=layers, reset=True) for name in "bc")
    groups["b"].fill("device", range(12))
    b.store(PROMPT, [range(6), range(6, 12)]).result()
    with c.lookup(PROMPT).result() as lease:
        assert lease.needed == (range(6), range(4, 6))
        assert groups["b"].state().cache.tiers["host"].pinned == 8
        lease.load([range(6), [PLACEHOLDER] * 4 + [10, 11]]).result()
    ids = [*range(6), 10, 11]
    assert groups["c"].read("device", ids) == groups["b"].read("device", ids)


def test_a_hit_comes_from_another_groups_disk_after_its_restart(groups, caches):
    data = store(groups["a"], caches["a"], range(6))
    wait_until(lambda: not groups["a"].state().cache.backlog)
    restart(groups["a"].workers[0])
    groups["a"].assert_drained()
    assert load(groups["b"], caches["b"]) == data
