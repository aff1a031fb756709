import pytest

import kvferry
from kvferry.v1.transfer_pb2 import TransferRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation import limits
from tests.leader.script import DONE, EPOCH, RUNNING, Script


def test_the_leader_alone_finishes_an_empty_transfer_and_warns(caplog):
    transfer = Script().submit("device", [], "host", [])
    assert (transfer.state, transfer.settled) == (DONE, True)
    assert "empty transfer" in caplog.text


@pytest.mark.parametrize("counts", [(0, 1), (1, 0), (3, 2)])
def test_the_leader_alone_refuses_unequal_counts(counts):
    with pytest.raises(kvferry.CountMismatch) as raised:
        Script().submit("device", range(counts[0]), "host", range(counts[1]))
    assert (raised.value.source_count, raised.value.target_count) == counts


@pytest.mark.parametrize(
    ("ends", "fields", "error"),
    [
        (("device", [8], "host", [0]), {}, kvferry.BlockOutOfRange),
        (("device", [0], "host", [8]), {}, kvferry.BlockOutOfRange),
        (("device", [0, 1], "host", [2, 2]), {}, kvferry.DuplicateTarget),
        (("device", [0, 1], "device", [1, 2]), {}, kvferry.OverlappingBlocks),
        (("device", [0], "host", [0]), {"group": "other"}, kvferry.UnknownGroup),
        (("device", [0], "disk", [0]), {}, kvferry.UnknownPool),
        (("device", [0, 4], "host", [0, 1]), {}, kvferry.BlockEmpty),
        (("device", [0], "host", [0]), {"timeout_s": -1}, kvferry.InvalidRequest),
        (("device", [0], "host", [0]), {"timeout_s": float("nan")}, kvferry.InvalidRequest),
        (("device", [0], "host", [0]), {"timeout_s": 3601}, kvferry.LimitExceeded),
        (("device", [0], "host", [0]), {"priority": -101}, kvferry.InvalidRequest),
        (("device", [0], "host", [0]), {"request_id": "x" * 129}, kvferry.LimitExceeded),
        (("device", [0], "host", [0]), {"epoch": EPOCH + 1}, kvferry.LeaderLost),
    ],
)
def test_a_refused_request_changes_nothing(script, ends, fields, error):
    before = script.core.describe()
    with pytest.raises(error):
        script.submit(*ends, **fields)
    assert script.core.describe() == before
    assert not script.core.effects
    assert not len(script.core.transfers.requests)


def test_a_source_may_repeat_or_be_yet_to_come(script):
    script.submit("device", [0, 0], "host", [0, 1])
    assert not script.submit("host", [1], "device", [7]).ended


def test_a_group_with_a_rank_missing_is_not_ready():
    script = Script()
    script.join(1, ranks=3)
    with pytest.raises(kvferry.GroupNotReady, match=r"lacks ranks \[0, 2\]"):
        script.submit("device", [0], "host", [0])


def test_blocks_do_not_cross_into_another_format():
    script = Script()
    script.join(ranks=1, group="a", dtype="float16")
    script.join(ranks=1, group="b", dtype="bfloat16")
    source, target = (Blocks(group=group, pool="host", ids=[0]) for group in "ab")
    with pytest.raises(kvferry.FormatMismatch, match="dtype"):
        script.core.submit(TransferRequest(source=source, target=target), 0)


@pytest.mark.parametrize(
    ("limit", "maximum"), [("TRANSFERS_IN_FLIGHT", 2), ("IDS_IN_FLIGHT", 4), ("REQUEST_IDS", 2)]
)
def test_past_a_limit_requests_are_refused_by_its_name_until_there_is_room(
    script, monkeypatch, limit, maximum
):
    monkeypatch.setattr(limits, limit, limits.Limit(limit.lower(), maximum))
    first, _ = (script.submit("device", [0], "host", [n], timeout_s=600) for n in range(2))
    with pytest.raises(kvferry.LimitExceeded) as raised:
        script.submit("device", [0], "host", [2])
    assert raised.value.metadata == {"limit": limit.lower(), "maximum": str(maximum)}
    script.finish(first)
    script.wait(limits.REQUEST_ID_TTL_S)
    assert script.submit("device", [0], "host", [2]).state == RUNNING


def test_a_retry_is_answered_from_the_first_try_for_the_stated_time(script):
    def submit():
        return script.submit("device", [0], "host", [0], request_id="r", epoch=EPOCH)

    first = submit()
    assert submit() is first
    script.finish(first)
    script.wait(59)
    assert submit() is first
    assert len(script.commands("copy")) == 1
    script.wait(2)
    assert submit() is not first


def test_a_request_id_cannot_name_two_transfers(script):
    script.submit("device", [0], "host", [0], request_id="r")
    with pytest.raises(kvferry.RequestIdReused):
        script.submit("device", [0], "host", [1], request_id="r")


def test_a_cancel_that_overtakes_its_request_still_stops_it(script):
    assert script.core.cancel("r", 0, script.now) is None
    with pytest.raises(kvferry.Cancelled):
        script.submit("device", [0], "host", [0], request_id="r")
