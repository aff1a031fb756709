"""When the core lets calls share one copy, and what a cancel or a failure then does."""

import pytest

from kvferry import Cancelled, IoError
from kvferry.v1.transfer_pb2 import TransferRequest
from kvferry.v1.types_pb2 import Blocks
from kvferry.validation import limits
from kvferry.validation.ids import transfer_id
from tests.leader.script import DONE, FAILED, Script


@pytest.fixture
def script():
    script = Script()
    for rank in range(2):
        script.join(rank, pools={"device": 8, "host": 8, "disk": 8})
    script.fill("device", range(4))
    script.core.effects.clear()
    return script


def submit_merged(script, count=3, target="host", timeouts_s=None):
    requests = [
        TransferRequest(
            source=Blocks(pool="device", ids=[block]),
            target=Blocks(pool=target, ids=[block]),
            timeout_s=timeouts_s[block] if timeouts_s else 0,
        )
        for block in range(count)
    ]
    return script.core.submit_merged(requests, script.now)


def test_each_rank_gets_one_command_and_sends_one_report(script):
    operations = submit_merged(script)
    assert [len(script.commands("copy", rank)) for rank in range(2)] == [1, 1]
    assert script.core.describe().groups[0].running == 3
    script.finish(operations[0])
    assert [operation.state for operation in operations] == [DONE] * 3
    script.assert_drained()


def test_the_copy_is_stopped_only_when_every_call_is_cancelled(script):
    first, second, third = submit_merged(script)
    for operation in (first, first, second):
        script.cancel(operation)
    assert not script.commands("stop")
    assert [command.priority for command in script.commands("hurry")] == [limits.MAX_PRIORITY]
    script.cancel(third)
    assert len(script.commands("stop")) == 1
    script.finish(third, Cancelled("stopped"))
    assert [operation.error.reason for operation in (first, second, third)] == ["CANCELLED"] * 3
    assert script.used("host") == 0


def test_a_later_reader_is_told_which_of_the_calls_it_depended_on(script):
    operations = submit_merged(script)
    reader = script.submit("host", [1], "device", [7])
    script.finish(operations[0], IoError("broken"))
    assert [operation.state for operation in (*operations, reader)] == [FAILED] * 4
    assert reader.error.metadata["on"] == transfer_id(operations[1].stamp)


def test_calls_that_could_fail_alone_are_not_merged_and_nothing_changes(script):
    assert submit_merged(script, target="disk") is None
    assert submit_merged(script, timeouts_s=[1, 1, 2]) is None
    assert submit_merged(script, count=5) is None  # The last source is empty.
    assert (script.core.effects, script.used("host")) == ([], 0)
    script.submit("device", [3], "host", [1])
    assert submit_merged(script) is None  # One call would have to wait.


def test_merged_calls_count_one_each_against_the_limit(script, monkeypatch):
    lowered = limits.Limit(limits.TRANSFERS_IN_FLIGHT.name, 3)
    monkeypatch.setattr(limits, "TRANSFERS_IN_FLIGHT", lowered)
    assert submit_merged(script, count=4) is None
    assert len(submit_merged(script, count=3)) == 3
