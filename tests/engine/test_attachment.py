"""How a rank's memory stays attached, and how its worker is fenced."""

import pytest

from kvferry import Attachment, Client, Format, shared_array
from kvferry_engine import attachment
from kvferry_engine.attachment import AttachmentKeeper, PoolNames
from tests.engine.faults import fail_first
from tests.support import BLOCK_BYTES, wait_until


@pytest.fixture
def start_keeper(group, monkeypatch):
    """Make an AttachmentKeeper for rank 0 of the shared group."""
    keepers = []
    monkeypatch.setattr(attachment, "_RETRY_DELAY_S", 0.01)

    def start():
        names, tensors = PoolNames.unique("test"), [shared_array((4, BLOCK_BYTES))]
        keepers.append(
            AttachmentKeeper(
                group.client, names, tensors, Format(), group=group.name, rank=0, ranks=2
            )
        )
        return keepers[-1]

    yield start
    for keeper in keepers:
        keeper.close()


def test_a_rank_attaches_and_fences_in_spite_of_unexpected_errors(
    start_keeper, monkeypatch, caplog
):
    errors = fail_first(monkeypatch, Client, "attach", OSError("too many open files"))
    keeper = start_keeper()
    wait_until(lambda: not errors)
    faults = (keeper, "_group_changed_model"), (Attachment, "fence")
    for generation, (owner, method) in enumerate(faults, 1):
        errors = fail_first(monkeypatch, owner, method, RuntimeError(method))
        keeper.request_generation(generation)
        wait_until(lambda n=generation, errors=errors: not errors and keeper.generation == n)
    assert caplog.text.count("cannot attach rank 0: too many open files") == 1


def test_a_rank_that_cannot_attach_has_nothing_to_fence(start_keeper, monkeypatch):
    monkeypatch.setattr(attachment, "_STARTUP_TIMEOUT_S", 0)
    monkeypatch.setattr(AttachmentKeeper, "_find_group", lambda _: None)
    keeper = start_keeper()
    keeper.request_generation(1)
    wait_until(lambda: keeper.generation == 1)
