"""Whatever a caller sends, however little sense it makes, the core refuses it or stays sound."""

import contextlib
import random

import pytest

from kvferry import FullAttention, IoError, KvferryError, RecurrentState, SlidingWindow
from kvferry.types.layers import encode_layer_group
from kvferry.v1 import cache_pb2 as pb
from kvferry_leader.core.transfers.copy import RUNNING
from tests.cache.invariants import check_tree
from tests.leader.script import Script

KEYS = [bytes([n]) * 16 for n in range(5)]  # so few that each plays every part
LAYERS = [FullAttention(), SlidingWindow(1), SlidingWindow(3), RecurrentState()]
NUMBERS = [0, 0, 0, 1, 1, 2, 2**32 - 1]


def any_call(rng, groups, leases):
    keys = rng.sample(KEYS, rng.randint(0, 3))

    def table():
        positions = sorted(rng.sample(range(len(keys)), rng.randint(0, len(keys))))
        ids = rng.sample(range(8), len(positions))
        return pb.BlockTable(positions=positions, ids=ids)

    def retention():
        first, end = (rng.choice([*NUMBERS, 2**64 - 1]) for _ in range(2))
        duration_s = rng.choice([0, 0, 1, 1e-300, 1e300])
        return [pb.Retention(first_token=first, end_token=end, duration_s=duration_s)][:end]

    pool, tables = rng.choice(["device"] * 5 + ["host"]), [table() for _ in range(groups)]
    tails = [pb.Tail(position=rng.randint(0, len(keys)), tokens=1, key=key) for key in KEYS]
    calls = {
        "lookup": pb.Lookup(
            keys=b"".join(keys),
            root=rng.choice(KEYS),
            tails=tails[: rng.choice([0, 5])],
            retention=retention(),
            lease_s=2,
        ),
        "store": pb.Store(
            first_block=rng.choice([0] * 9 + NUMBERS),
            keys=b"".join(keys),
            pool=pool,
            tables=tables,
            retention=retention(),
            tail_tokens=rng.choice(NUMBERS),
            tail_parent=rng.choice(KEYS),
            replaces=rng.choice([b"", *KEYS]),
        ),
        "load": pb.Load(
            lease=leases[-1], pool=pool, tables=tables, first_block=rng.choice(NUMBERS)
        ),
        "release": pb.Release(lease=rng.choice(leases[-3:])),
        "reset": pb.Reset(),
    }
    (kind,) = rng.choices(list(calls), [30, 30, 10, 20, 1])
    return {kind: calls[kind]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_no_request_breaks_the_cache(seed):
    rng, script, leases = random.Random(seed), Script(), [0]
    script.join(ranks=1, pools={"device": 8, "host": 6, "disk": 6})
    layers = [encode_layer_group(layer) for layer in rng.sample(LAYERS, rng.randint(1, 2))]
    spec = pb.CacheSpec(block_tokens=2, layer_groups=layers, policy=seed % 2)
    core = script.core
    core.submit(pb.CacheRequest(spec=spec, open=pb.Open(reset=rng.random() < 0.5)), script.now)
    for step in range(500):
        if step % 20 == 0:
            script.fill("device", range(8))
            script.wait(0.5)
        with contextlib.suppress(KvferryError):
            request = pb.CacheRequest(**any_call(rng, len(layers), leases))
            result = core.submit(request, script.now).result
            leases += filter(None, [result and result.lease])
        for copy in list(core.transfers.scheduler.copies.values()):
            if copy.state == RUNNING and rng.random() < 0.7:
                script.finish(copy, IoError("it failed") if rng.random() < 0.05 else None)
        check_tree(core.caches.states["default"].cache.tree)
