"""Transfers between groups, and handoffs, in the leader's core."""

import pytest

import kvferry
from kvferry.v1.cache_pb2 import CacheRequest
from kvferry.v1.handoff_pb2 import Decline, HandoffRequest, Take
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation import limits
from tests.leader.script import DONE, HEARTBEAT_TIMEOUT_S, RUNNING, WAITING, Script, copy_of


@pytest.fixture
def script():
    """Groups of one rank: "default", with device blocks 0 to 3 filled, and "decode"."""
    script = Script()
    for group in ("default", "decode"):
        script.join(ranks=1, group=group, port="port")
    script.fill("device", range(4))
    return script


def call(script, name="id", **fields):
    return script.core.submit(HandoffRequest(handoff_id=name, **fields), script.now)


def offer(script, ids=(0, 1), **fields):
    return call(script, offer=Blocks(pool="device", ids=ids), **fields)


def take(script, ids=(4, 5), places=(), group="decode", **fields):
    target = Blocks(group=group, pool="device", ids=ids)
    return call(script, take=Take(target=target, places=places), **fields)


def finish(script, transfer, error=None):
    serving = copy_of(transfer).counterpart
    script.finish(transfer, error)
    script.finish(serving)


@pytest.mark.parametrize(
    ("other", "field"),
    [({"dtype": "float16"}, "dtype"), ({"model_id": "tuned"}, "model_id"), ({"ranks": 2}, "ranks")],
)
def test_groups_of_different_formats_are_refused_by_the_field(script, other, field):
    for rank in range(other.get("ranks", 1)):
        script.join(rank, **{"ranks": 1, "group": "other"} | other)
    standing = offer(script)
    for attempt in (
        lambda: script.submit("device", [0], "host", [0], target_group="other"),
        lambda: take(script, group="other"),
    ):
        with pytest.raises(kvferry.FormatMismatch, match=field) as refusal:
            attempt()
        assert refusal.value.metadata["field"] == field
    assert not standing.ended


def test_a_sender_needs_a_data_port_and_a_receiver_does_not(script):
    script.join(ranks=1, group="closed")
    finish(script, script.submit("device", [0], "host", [0], target_group="closed"))
    with pytest.raises(kvferry.Unsupported, match=r"group closed .* --peer-listen"):
        script.submit("host", [0], "host", [0], group="closed", target_group="default")


def test_each_transfer_between_groups_has_a_ticket_of_its_own_that_only_its_workers_get(script):
    for block in range(2):
        script.submit("device", [0], "host", [block], target_group="decode")
    codes = [copy.ticket.code for copy in script.commands("copy") if copy.HasField("ticket")]
    assert codes[0] == codes[1] != codes[2] == codes[3]


@pytest.mark.parametrize(("sender", "receiver"), [(True, True), (True, False), (False, True)])
def test_long_pulls_are_allowed_only_if_the_workers_of_both_groups_know_them(sender, receiver):
    script = Script()
    script.join(ranks=1, port="port", long_pulls=sender)
    script.join(ranks=1, group="decode", long_pulls=receiver)
    script.fill("device", [0])
    script.submit("device", [0], "host", [0], target_group="decode")
    allowed = [copy.ticket.long_pulls for copy in script.commands("copy") if copy.ticket.senders]
    assert allowed == [sender and receiver]


def test_priority_is_inherited_across_groups(script):
    first = script.submit("device", [0], "host", [0])
    between_groups = script.submit("host", [0], "host", [0], target_group="decode")
    script.submit("host", [0], "device", [0], group="decode", priority=9)
    assert (copy_of(first).priority, copy_of(between_groups).priority) == (9, 9)


def test_a_take_gets_what_was_offered_though_a_write_was_accepted_in_between(script):
    offered, write = offer(script), script.submit("device", [3], "device", [0])
    taking = take(script)
    assert (write.state, taking.state) == (WAITING, RUNNING)
    finish(script, taking)
    assert (offered.state, write.state) == (DONE, RUNNING)


def test_an_offer_may_be_of_blocks_that_are_still_on_their_way(script):
    filling = script.submit("device", [0], "device", [7])
    offered, taking = offer(script, [7]), take(script, [0])
    assert taking.state == WAITING
    script.finish(filling, kvferry.IoError("no"))
    assert (taking.error.reason, offered.error.reason) == ("DEPENDENCY_FAILED",) * 2
    script.assert_drained()


def test_a_take_waits_a_while_for_its_offer(script):
    in_time, too_soon = take(script), take(script, [6], name="never")
    script.wait(HEARTBEAT_TIMEOUT_S - 1)
    offered = offer(script)
    finish(script, in_time)
    script.wait(1.5)
    assert (offered.result.taken, too_soon.error.reason) == (True, "UNKNOWN_HANDOFF")
    script.assert_drained()


def test_a_decline_that_comes_first_frees_the_sender_on_arrival(script):
    call(script, decline=Decline())
    offered = offer(script)
    assert (offered.state, offered.settled, offered.result.taken) == (DONE, True, False)
    script.assert_drained()


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ({"ids": [4]}, "COUNT_MISMATCH"),
        ({"places": [0]}, "COUNT_MISMATCH"),
        ({"places": [0, 2]}, "BLOCK_OUT_OF_RANGE"),
    ],
)
@pytest.mark.parametrize("comes_first", [False, True])
def test_a_wrong_take_leaves_the_offer_standing(script, wrong, reason, comes_first):
    offered = None if comes_first else offer(script)
    try:
        taking = take(script, **wrong)
    except kvferry.KvferryError as error:
        taking, found = None, error
    offered = offered or offer(script)
    assert (taking.error if taking else found).reason == reason
    assert not offered.ended


def test_a_take_cannot_be_aimed_at_an_offered_block_even_one_that_it_leaves(script):
    offer(script)
    with pytest.raises(kvferry.OverlappingBlocks):
        take(script, [1], [0], group="default")


def test_an_id_serves_once_and_is_forgotten_in_time(script):
    offered, taking = offer(script), take(script)
    with pytest.raises(kvferry.RequestIdReused):
        offer(script)
    with pytest.raises(kvferry.UnknownHandoff, match="has been taken"):
        take(script, [6, 7])
    call(script, decline=Decline())
    assert not offered.ended
    finish(script, taking)
    script.wait(limits.REQUEST_ID_TTL_S + 1)
    assert len(script.core.handoffs) == 0


def test_with_a_lost_receiver_the_offer_ends_and_settles_only_with_the_take(script):
    offered, taking = offer(script), take(script)
    serving, receiver = copy_of(taking).counterpart, script.workers["decode", 0]
    script.core.on_disconnect(receiver, "was killed", script.now)
    script.finish(serving)
    assert (offered.error.reason, offered.settled) == ("WORKER_LOST", False)
    script.join(ranks=1, group="decode")
    assert (taking.settled, offered.settled) == (True, True)
    assert script.core.describe("default").groups[0].handoffs == {"dropped": 1}
    script.assert_drained()


def test_an_offer_does_not_keep_its_worker_from_leaving(script):
    offered = offer(script, timeout_s=3600)
    write = script.submit("device", [3], "device", [0])
    script.tell(0, leave={})
    assert (offered.error.reason, offered.settled, write.state) == ("WORKER_LOST", True, RUNNING)


@pytest.mark.parametrize("how", ["declines", "gives up"])
def test_a_receiver_whose_early_take_is_over_does_not_hold_the_sender(script, how):
    taking = take(script)
    call(script, decline=Decline()) if how == "declines" else script.wait(HEARTBEAT_TIMEOUT_S + 1)
    assert taking.error.reason == "UNKNOWN_HANDOFF"
    assert offer(script).settled


def test_a_take_that_would_wait_for_its_own_offer_fails_at_once(script):
    script.fill("device", [4], "decode")
    offer(script)
    script.submit("device", [4], "device", [0], group="decode", target_group="default")
    assert take(script).error.reason == "OVERLAPPING_BLOCKS"


def test_a_take_gets_the_priority_of_what_waits_for_its_offer(script):
    offer(script)
    script.submit("device", [3], "device", [0], priority=9)
    assert [copy.priority for copy in copy_of(take(script, priority=-5)).with_counterpart] == [9, 9]


def test_a_router_is_answered_while_the_group_that_it_names_is_down(script):
    script.finish(
        script.core.submit(CacheRequest(group="decode", spec={"block_tokens": 4}, open={}), 0)
    )
    script.lose(0)
    result = script.core.submit(CacheRequest(locate={}), 0).result
    assert result.tokens_by_group == {"decode": 0}
