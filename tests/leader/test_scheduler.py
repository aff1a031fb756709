import pytest

import kvferry
from kvferry import Cancelled, IoError
from kvferry.v1 import types_pb2
from kvferry_leader.core.transfers.copy import TRANSITIONS, CopyState
from tests.leader.script import DONE, FAILED, HEARTBEAT_TIMEOUT_S, RUNNING, WAITING, Script, copy_of

STOPPED = Cancelled("stopped")


def test_a_transfer_is_done_only_when_every_rank_is(script):
    transfer = script.submit("device", [0], "host", [0])
    script.report(transfer, 1)
    script.report(transfer, 1)
    assert transfer.state == RUNNING
    script.report(transfer, 0)
    assert (transfer.state, transfer.settled, copy_of(transfer).bytes) == (DONE, True, 20)
    script.assert_drained()


def test_a_copy_can_only_move_forwards_and_by_a_listed_transition(script):
    assert all(before < after for before, after in TRANSITIONS)
    copy = copy_of(script.submit("device", [0], "host", [0]))
    with pytest.raises(AssertionError, match="RUNNING to SETTLED"):
        copy.move_to(CopyState.SETTLED)


def test_a_read_names_the_stamp_of_the_write_before_it(script):
    write = script.submit("device", [0], "host", [0])
    script.submit("host", [0], "device", [7])
    script.submit("device", [1], "host", [0])
    script.finish(write)
    assert script.commands("copy")[1].source_stamps == write.stamp.to_bytes(8, "little")


def test_only_conflicts_wait(script):
    first = script.submit("device", [0], "host", [0])
    same_source = script.submit("device", [0], "host", [1])
    reads_output = script.submit("host", [0], "device", [7])
    overwrites_source = script.submit("device", [1], "device", [0])
    states = [t.state for t in (same_source, reads_output, overwrites_source)]
    assert states == [RUNNING, WAITING, WAITING]
    script.finish(first)
    assert (reads_output.state, overwrites_source.state) == (RUNNING, WAITING)


def test_one_failed_rank_of_four_is_named_and_the_targets_are_empty_on_all():
    script = Script()
    for rank in range(4):
        script.join(rank, ranks=4)
    script.fill("device", [0])
    script.fill("host", [5])
    transfer = script.submit("device", [0], "host", [5])
    script.report(transfer, 0)
    script.report(transfer, 2, IoError("broken"))
    assert [len(script.commands("stop", rank)) for rank in range(4)] == [0, 1, 0, 1]
    assert not transfer.ended
    script.finish(transfer)
    assert (transfer.state, str(transfer.error)) == (FAILED, "rank 2 of group default: broken")
    reasons = [transfer.rank_results()[rank].reason for rank in range(4)]
    assert reasons == [0, 0, types_pb2.REASON_IO_ERROR, 0]
    assert [script.cleared_labels(rank) for rank in range(4)] == [[[5]]] * 4
    with pytest.raises(kvferry.BlockEmpty):
        script.submit("host", [5], "device", [1])


def test_a_failure_spreads_to_what_needs_its_output_and_no_further(script):
    first = script.submit("device", [0], "host", [0])
    chain = [script.submit("host", [n % 2], "host", [1 - n % 2]) for n in range(3000)]
    overwrite = script.submit("device", [1], "host", [0])
    script.finish(first, IoError("broken"))
    script.finish_deferred_work()
    assert {transfer.error.reason for transfer in chain} == {"DEPENDENCY_FAILED"}
    script.finish(overwrite)
    assert (overwrite.state, script.used("host")) == (DONE, 1)
    script.assert_drained()


def test_priority_is_inherited_down_the_whole_chain(script):
    first = script.submit("device", [0], "host", [0], priority=-5)
    second = script.submit("host", [0], "host", [1])
    bystander = script.submit("device", [0], "host", [2])
    script.submit("host", [1], "device", [7], priority=9)
    assert [(h.stamp, h.priority) for h in script.commands("hurry")][-1] == (first.stamp, 9)
    script.finish(first)
    assert script.commands("copy")[-1].priority == 9
    assert (copy_of(second).priority, copy_of(bystander).priority) == (9, 0)


def test_a_cancelled_transfer_ends_when_the_workers_have_stopped(script):
    transfer = script.submit("device", [0], "host", [0])
    script.cancel(transfer)
    script.report(transfer, 0, STOPPED)
    assert not transfer.ended
    script.report(transfer, 1)
    assert (transfer.error.reason, transfer.settled) == ("CANCELLED", True)


def test_a_cancel_that_comes_too_late_leaves_the_transfer_done(script):
    transfer = script.submit("device", [0], "host", [0])
    script.cancel(transfer)
    script.finish(transfer)
    assert (transfer.state, transfer.error, script.used("host")) == (DONE, None, 1)


def test_a_cancelled_waiter_ends_at_once_but_lets_nobody_overtake(script):
    reader = script.submit("device", [0], "host", [0])
    cancelled = script.submit("device", [1], "device", [0])
    same_target = script.submit("device", [2], "device", [0])
    its_source = script.submit("device", [3], "device", [1])
    script.cancel(cancelled)
    assert (cancelled.state, cancelled.settled) == (FAILED, True)
    assert (same_target.state, its_source.state, script.cleared_labels()) == (WAITING, RUNNING, [])
    script.finish(reader)
    assert (same_target.state, script.cleared_labels()) == (RUNNING, [[0]])


def test_a_deadline_stops_running_and_waiting_transfers(script):
    running = script.submit("device", [0], "host", [0], timeout_s=2)
    waiting = script.submit("device", [1], "host", [0], timeout_s=1)
    script.wait(1)
    assert (waiting.error.reason, waiting.settled) == ("DEADLINE_EXCEEDED", True)
    script.wait(1)
    assert (len(script.commands("stop")), running.ended) == (1, False)
    script.finish(running, STOPPED)
    assert (running.error.reason, running.settled) == ("DEADLINE_EXCEEDED", True)
    script.assert_drained()


def test_a_rank_that_cannot_stop_leaves_its_blocks_out_of_use_until_it_does(script):
    stuck = script.submit("device", [0], "host", [0], timeout_s=1)
    script.report(stuck, 0)
    script.wait(1 + HEARTBEAT_TIMEOUT_S)
    assert (stuck.error.reason, stuck.settled) == ("DEADLINE_EXCEEDED", False)
    later = script.submit("device", [1], "host", [0])
    assert later.state == WAITING
    script.report(stuck, 1)
    assert (stuck.state, stuck.settled, later.state) == (FAILED, True, RUNNING)
