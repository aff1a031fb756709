import pytest

import kvferry
from kvferry import Cancelled
from kvferry.v1.transfer_pb2 import WriteRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.v1.worker_pb2 import Hello, Join, Leave
from kvferry.validation import limits
from tests.leader.script import DONE, HEARTBEAT_TIMEOUT_S, RUNNING, Script, holdings


def attach(script, rank, memory_id):
    script.tell(rank, add_pools=holdings({"engine": 8}, memory_id))


def test_capacity_is_the_least_over_the_ranks():
    script = Script()
    script.join(0, pools={"host": 9, "device": 2})
    script.join(1, pools={"host": 5})
    assert [(p.name, p.capacity) for p in script.core.describe().groups[0].pools] == [("host", 5)]


def test_the_pools_of_all_groups_together_are_bounded():
    script, most = Script(), limits.POOLS_PER_WORKER.maximum
    for number in range(limits.POOLS.maximum // most):
        pools = {f"pool-{n}": 1 for n in range(most - (number == 0))}
        script.join(0, group=f"group-{number}", pools=pools)
    script.join(0, pools={"host": 1})
    script.join(1, pools={"host": 1})
    attach(script, 0, memory_id=1)
    assert script.commands("verdict")[-1].error.metadata["limit"] == "pools"
    with pytest.raises(kvferry.LimitExceeded, match="pools"):
        script.join(0, group="one-more")


def test_a_new_leader_trusts_only_blocks_that_all_ranks_agree_on():
    script = Script()
    script.join(0, labels=[7, 7, 0, 9])
    script.join(1, labels=[7, 8, 8, 9])
    assert (script.used("host"), script.cleared_labels(1)) == (2, [[1, 2]])
    script.submit("host", [0, 3], "device", [0, 1])
    with pytest.raises(kvferry.BlockEmpty):
        script.submit("host", [1], "device", [2])


def test_a_silent_worker_fails_its_group_and_no_other(script):
    script.join(ranks=1, group="other")
    script.fill("device", [0], "other")
    elsewhere = script.submit("device", [0], "host", [0], "other")
    running = script.submit("device", [0], "host", [0])
    waiting = script.submit("host", [0], "host", [1])
    script.report(running, 0)
    script.wait(HEARTBEAT_TIMEOUT_S - 0.25, silent=[1])
    assert not running.ended
    script.wait(0.25, silent=[1])
    assert (running.error.reason, running.settled) == ("WORKER_LOST", False)
    assert (waiting.error.reason, waiting.settled) == ("WORKER_LOST", True)
    assert ([rank for rank, _ in script.disconnected()], elsewhere.state) == ([1], RUNNING)


def test_a_leader_that_was_paused_blames_nobody(script):
    script.core.tick(script.now + 10 * HEARTBEAT_TIMEOUT_S)
    assert not script.disconnected()


def test_a_returning_worker_settles_its_transfers_and_clears_what_they_wrote(script):
    kept = script.fill("host", [0])
    failed = script.submit("device", [0], "host", [1])
    script.report(failed, 0)
    former = script.lose(1)
    script.join(1, incarnation=former.incarnation, labels=[kept.stamp, failed.stamp])
    assert (failed.settled, script.used("host")) == (True, 1)
    assert [1] in script.cleared_labels(0)
    assert [1] in script.cleared_labels(1)
    script.assert_drained()


def test_old_content_does_not_come_back_from_under_a_failed_write():
    script = Script()
    script.join(ranks=1, labels=[7, 7])
    script.submit("host", [0], "host", [1])
    script.join(ranks=1, incarnation=script.lose(0).incarnation, labels=[7, 7])
    assert script.used("host") == 1


def test_a_second_process_for_a_live_rank_is_refused(script):
    with pytest.raises(kvferry.RankTaken):
        script.join(1)
    assert script.core.cluster.groups["default"].ready


def test_a_worker_may_join_again_before_its_old_stream_is_missed(script):
    transfer = script.submit("device", [0], "host", [0])
    script.report(transfer, 0)
    script.join(1, incarnation=script.workers["default", 1].incarnation)
    assert (transfer.error.reason, transfer.settled) == ("WORKER_LOST", True)
    assert script.core.cluster.groups["default"].ready


@pytest.mark.parametrize(("other", "field"), [({"ranks": 3}, "ranks"), ({"dtype": "b"}, "dtype")])
def test_the_ranks_of_a_group_must_agree(other, field):
    script = Script()
    script.join(0, dtype="a")
    with pytest.raises(kvferry.FormatMismatch) as raised:
        script.join(1, **other)
    assert raised.value.metadata["field"] == field
    script.lose(0)
    assert script.join(1, **other).joined


def test_a_group_is_forgotten_some_time_after_all_have_left(script):
    transfer = script.submit("device", [0], "host", [0])
    script.lose(0)
    script.lose(1)
    script.wait(limits.PRESUMED_DEAD_AFTER_S - 1)
    assert (list(script.core.cluster.groups), transfer.settled) == (["default"], False)
    script.wait(1)
    assert (list(script.core.cluster.groups), transfer.settled) == ([], True)
    script.assert_drained()


def test_a_leaving_worker_is_kept_until_what_was_accepted_has_ended(script):
    first = script.submit("device", [0], "host", [0])
    second = script.submit("host", [0], "host", [1])
    script.tell(1, leave=Leave())
    with pytest.raises(kvferry.GroupNotReady, match="shutting down"):
        script.submit("device", [0], "host", [2])
    script.finish(first)
    script.wait(1)
    assert not script.disconnected()
    script.finish(second)
    script.wait(1)
    assert (second.state, script.disconnected()) == (DONE, [(1, None)])


def test_a_new_engine_does_not_inherit_the_transfers_of_the_last(script):
    attach(script, 0, 11)
    attach(script, 1, 12)
    running = script.submit("device", [0], "host", [0])
    waiting = script.submit("host", [0], "engine", [0])
    script.tell(0, drop_pool="engine")
    attach(script, 0, 13)
    script.finish(running)
    assert (running.state, waiting.error.reason) == (DONE, "POOL_DETACHED")
    assert len(script.commands("copy")) == 1


def test_a_write_to_an_engine_settles_only_when_its_memory_is_known_to_be_free(script):
    attach(script, 0, 11)
    attach(script, 1, 12)
    transfer = script.submit("device", [0], "engine", [0])
    script.lose(1)
    script.report(transfer, 0, Cancelled("stopped"))
    script.join(1)
    attach(script, 1, 99)
    assert (transfer.ended, transfer.settled) == (True, False)
    script.tell(1, drop_pool="engine")
    attach(script, 1, 12)
    assert transfer.settled
    script.assert_drained()


def test_a_group_of_another_size_does_not_settle_writes_to_an_engine():
    script = Script()
    script.join(ranks=1, labels=[7])
    attach(script, 0, 11)
    transfer = script.submit("host", [0], "engine", [0])
    script.lose(0)
    script.join(ranks=2)
    assert not transfer.settled
    attach(script, 0, 11)
    assert transfer.settled


def test_a_rank_that_stays_lost_is_taken_for_dead(script):
    transfer = script.submit("device", [0], "host", [0])
    script.report(transfer, 0)
    script.lose(1)
    script.wait(limits.PRESUMED_DEAD_AFTER_S - 1)
    assert not transfer.settled
    script.wait(1)
    assert transfer.settled
    script.assert_drained()


def test_a_format_gains_nothing_while_a_block_is_on_its_way():
    script = Script()
    script.join(ranks=1)
    script.core.submit(WriteRequest(target=Blocks(pool="host", ids=[0])), script.now)
    script.tell(0, add_pools=holdings({"engine": 8}, 11, model_id="tuned"))
    assert script.commands("verdict")[0].error.metadata["field"] == "model_id"


def test_a_worker_that_is_lost_while_detaching_may_still_be_writing():
    script = Script()
    script.join(ranks=1, labels=[7])
    attach(script, 0, 11)
    transfer = script.submit("host", [0], "engine", [0])
    script.tell(0, drop_pool="engine")
    script.lose(0)
    script.join(ranks=1)
    assert (transfer.ended, transfer.settled) == (True, False)


def test_a_write_that_outlasts_another_ranks_restart_fails_and_leaves_no_label(script):
    transfer = script.submit("device", [0], "host", [1])
    script.report(transfer, 1)
    script.lose(1)
    script.join(1)
    script.core.effects.clear()
    script.report(transfer, 0)
    assert (transfer.error.reason, script.cleared_labels(0)) == ("WORKER_LOST", [[1]])


def test_a_replaced_worker_that_returns_with_a_stuck_copy_keeps_it_unsettled():
    script = Script()
    first = script.join(ranks=1)
    attach(script, 0, memory_id=1)
    transfer = script.submit("engine", [0], "engine", [1])
    (command,) = script.commands("copy")
    script.lose(0)
    script.join(ranks=1)
    script.lose(0)

    hello = Hello(group="default", ranks=1, incarnation=first.incarnation)
    hello.holdings.CopyFrom(holdings({"engine": 8}, memory_id=1))
    script.workers["default", 0] = script.core.on_connect(hello, script.now)
    script.tell(0, stuck=command)
    script.tell(0, join=Join())
    assert not transfer.settled
    script.report(transfer, 0, Cancelled("stopped"))
    assert transfer.settled
    script.assert_drained()
