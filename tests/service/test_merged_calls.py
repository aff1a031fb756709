"""Calls that arrive in one message share a copy, and behave as if they had come one by one."""

import queue

import pytest

from kvferry import Blocks, Cancelled, WorkerLost
from kvferry.errors import decode_error
from kvferry.protocol.channels import Endpoint
from kvferry.v1 import cache_pb2, types_pb2
from kvferry.v1 import transfer_pb2 as pb
from kvferry.v1.transfer_pb2_grpc import TransferServiceStub
from tests.cache.scripted import keys_of
from tests.support import BLOCK_BYTES, BLOCKS, LATER_FIELD, frozen, metric


class Session:
    """A raw `Session` stream, on which the test decides which calls share a message."""

    def __init__(self, channel):
        self._messages, self._answers, self._tags = queue.SimpleQueue(), {}, 0
        self._responses = TransferServiceStub(channel).Session(iter(self._messages.get, None))

    def send(self, calls):
        """Send the calls in one message, and return their tags."""
        for call in calls:
            call.tag = self._tags = self._tags + 1
        self._messages.put(pb.SessionRequest(calls=calls))
        return [call.tag for call in calls]

    def wait(self, tags):
        while not self._answers.keys() >= set(tags):
            self._answers |= {answer.tag: answer for answer in next(self._responses).answers}
        return [self._answers[tag] for tag in tags]

    def run(self, calls):
        return self.wait(self.send(calls))

    def close(self):
        self._messages.put(None)


@pytest.fixture
def session(cluster):
    with Endpoint(cluster.address).connect() as channel:
        yield (session := Session(channel))
        session.close()


def transfer(group, sources, targets, pools=("device", "host"), **fields):
    source, target = (
        types_pb2.Blocks(group=group.name, pool=pool, ids=ids)
        for pool, ids in zip(pools, (sources, targets), strict=True)
    )
    return pb.Call(transfer=pb.TransferRequest(source=source, target=target, **fields))


def store(group, keys, ids):
    """Return a store of the last blocks of a prompt, as a decoding engine would send it."""
    first = len(keys) - len(ids)
    start = max(first - 1, 0)
    table = cache_pb2.BlockTable(positions=range(first, len(keys)), ids=ids)
    fields = {"first_block": start, "keys": b"".join(keys[start:]), "tables": [table]}
    return pb.Call(
        cache=cache_pb2.CacheRequest(group=group.name, store={"pool": "device"} | fields)
    )


def reasons(answers):
    return [decode_error(a.error).reason if a.HasField("error") else None for a in answers]


def copies_reported(group):
    return group.state().workers[0].copies


def blocks_of(data, ids):
    """Pick blocks out of what `Group.fill` has returned for the ids from 0 on."""
    return [b"".join(rank[i * BLOCK_BYTES :][:BLOCK_BYTES] for i in ids) for rank in data]


def test_transfers_share_one_copy_and_each_has_its_own_result(cluster, group, session):
    def counted():
        return metric(cluster.leader, "kvferry_transfers_total", route="device_to_host")

    data = group.fill("device", range(12))
    copies, transfers = copies_reported(group), counted()
    sources = [[0], [1, 2, 3], [4], [4, 5]]
    targets = [[9], [8, 7, 6], [5], [4, 3]]
    answers = session.run([transfer(group, *ids) for ids in zip(sources, targets, strict=True)])

    assert (copies_reported(group) - copies, counted() - transfers) == (1, 4)
    assert len({answer.result.transfer_id for answer in answers}) == 4
    for answer, ids in zip(answers, sources, strict=True):
        assert (answer.result.state, answer.result.settled) == (pb.TRANSFER_STATE_DONE, True)
        assert [rank.bytes for rank in answer.result.ranks] == [len(ids) * BLOCK_BYTES] * 2
    assert group.read("host", range(9, 2, -1)) == blocks_of(data, [0, 1, 2, 3, 4, 4, 5])


def test_a_bad_call_gets_its_own_error_and_its_neighbours_still_run(new_group, session):
    group = new_group()
    data = group.fill("device", range(40))
    calls = [transfer(group, [block], [block]) for block in range(40)]
    bad = {
        3: (transfer(group, [3], [BLOCKS]), "BLOCK_OUT_OF_RANGE"),
        11: (transfer(group, [50], [11]), "BLOCK_EMPTY"),
        12: (transfer(group, [1, 2], [12]), "COUNT_MISMATCH"),
        20: (transfer(group, [1, 2], [20, 20]), "DUPLICATE_TARGET"),
        30: (transfer(group, [30], [30], timeout_s=float("nan")), "INVALID_REQUEST"),
        31: (transfer(group, [31], [31], request_id="x" * 129), "LIMIT_EXCEEDED"),
    }
    for index, (call, _) in bad.items():
        calls[index] = call
    assert reasons(session.run(calls)) == [bad.get(i, (None, None))[1] for i in range(40)]
    good = [block for block in range(40) if block not in bad]
    assert group.read("host", good) == blocks_of(data, good)
    assert group.state().pools["host"].used == len(good)


def test_a_call_with_a_later_field_is_refused_alone(group, session):
    group.fill("device", range(3))
    calls = [transfer(group, [block], [block]) for block in range(3)]
    calls[1].transfer.MergeFromString(LATER_FIELD)
    assert reasons(session.run(calls)) == [None, "UNSUPPORTED", None]


def test_calls_that_conflict_take_effect_in_the_order_of_the_message(group, session):
    data = group.fill("device", range(4))
    within = "device", "device"
    moves = [(0, 10), (10, 11), (1, 10), (2, 12), (3, 12), (12, 0), (11, 13)]
    answers = session.run([transfer(group, [a], [b], within) for a, b in moves])
    assert not any(reasons(answers))
    assert group.read("device", [0, 10, 11, 12, 13]) == blocks_of(data, [3, 1, 0, 3, 0])


def test_a_retry_in_the_same_message_or_a_later_one_does_not_run_again(group, session):
    def named(block):
        return transfer(group, [block], [block], request_id=f"merged-retry-{block}")

    data = group.fill("device", range(3))
    first = session.run([named(0), named(1)])
    group.fill("device", [0, 1])
    again = session.run([named(0), named(1), named(2), named(2)])
    ids = [answer.result.transfer_id for answer in again]
    assert ids[:2] == [answer.result.transfer_id for answer in first]
    assert ids[2] == ids[3]
    assert group.read("host", range(3)) == data


def test_a_short_deadline_fails_only_its_own_call(group, session):
    group.fill("device", range(3))
    with frozen(group.workers[0]):
        earlier = session.send([transfer(group, [0], [1])])
        # The second call waits behind that one, for longer than it may.
        timeouts_s = 30, 0.1, 30
        tags = session.send([transfer(group, [i], [i], timeout_s=timeouts_s[i]) for i in range(3)])
        session.wait([tags[1]])
    assert reasons(session.wait(earlier + tags)) == [None, None, "DEADLINE_EXCEEDED", None]


def test_a_cancel_does_not_fail_the_calls_that_share_the_copy(group, session):
    data = group.fill("device", range(4))
    with frozen(group.workers[1]):
        tags = session.send([transfer(group, [block], [block]) for block in range(4)])
        session.run([pb.Call(cancel=tags[1])])
        assert group.state().running == 4
    assert reasons(session.wait(tags)) == [None] * 4
    assert group.read("host", range(4)) == data


def test_a_lost_worker_fails_every_call_of_the_copy(new_group, session):
    group = new_group(2)
    group.fill("device", range(4))
    group.workers[1].freeze()
    tags = session.send([transfer(group, [block], [block]) for block in range(4)])
    group.wait_for(running=4)
    group.workers[1].kill()
    assert reasons(session.wait(tags)) == [WorkerLost.reason] * 4


def test_stores_share_one_copy_and_each_has_its_own_counts(new_group, session):
    group = new_group(2)
    cache, data = group.open_cache(), group.fill("device", range(8))
    prompts = [keys_of(name, 3) for name in "abc"]
    cache.store(prompts[0][:2], [0, 1]).result()
    cache.store(prompts[2], [5, 6, 7]).result()
    copies = copies_reported(group)
    ids = [1, 2], [3, 4, 0], [7]
    answers = session.run([store(group, *each) for each in zip(prompts, ids, strict=True)])

    counts = [(answer.result.cache.stored, answer.result.cache.skipped) for answer in answers]
    assert (counts, copies_reported(group) - copies) == ([(1, 1), (3, 0), (0, 1)], 1)
    for keys, stored_from in zip(prompts, ([0, 1, 2], [3, 4, 0], [5, 6, 7]), strict=True):
        with cache.lookup(keys).result() as lease:
            assert lease.load([20, 21, 22]).result().good_tokens == 12
        assert group.read("device", [20, 21, 22]) == blocks_of(data, stored_from)


def test_a_bad_store_and_a_repeated_one_do_not_disturb_the_others(new_group, session):
    group = new_group()
    cache = group.open_cache()
    group.fill("device", range(4))
    a, b, c = (keys_of(name, 1) for name in "abc")
    stores = (a, [0]), (b, [9]), (a, [1]), (c, [2])
    answers = session.run([store(group, *each) for each in stores])
    assert reasons(answers) == [None, "BLOCK_EMPTY", None, None]
    assert [answer.result.cache.stored for answer in answers] == [1, 0, 0, 1]
    assert [cache.lookup(keys).result().blocks for keys in (a, b, c)] == [1, 0, 1]


def test_the_python_client_gets_the_same_outcomes_however_its_calls_are_batched(cluster, group):
    data = group.fill("device", range(BLOCKS))
    with frozen(cluster.leader):
        futures = [
            group.client.transfer(Blocks("device", [block]), Blocks("host", [block]))
            for block in range(BLOCKS)
        ]
        futures[5].cancel()
    done = [block for block, future in enumerate(futures) if not future.exception()]
    assert isinstance(futures[5].exception(), Cancelled | None)
    assert len(done) >= BLOCKS - 1
    assert {futures[block].result().bytes for block in done} == {2 * BLOCK_BYTES}
    assert group.read("host", done) == blocks_of(data, done)
