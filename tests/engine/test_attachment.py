"""How a rank's memory stays attached, and how its worker is fenced."""

from dataclasses import replace

import pytest

from kvferry import (
    Attachment,
    Client,
    Format,
    FormatMismatch,
    InvalidLayout,
    LimitExceeded,
    shared_array,
)
from kvferry_engine import attachment
from kvferry_engine.attachment import AttachmentKeeper, PoolNames
from tests.engine.faults import fail_first
from tests.support import BLOCK_BYTES, wait_until


@pytest.fixture
def start_keeper(group, monkeypatch):
    """Make an AttachmentKeeper for rank 0 of a group, by default the shared one."""
    keepers = []
    monkeypatch.setattr(attachment, "_RETRY_DELAY_S", 0.01)

    def start(group=group, ranks=2, model_id=""):
        names, tensors = PoolNames.unique("test"), [shared_array((4, BLOCK_BYTES))]
        keepers.append(
            AttachmentKeeper(
                group.client,
                names,
                tensors,
                Format(model_id=model_id),
                group=group.name,
                rank=0,
                ranks=ranks,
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
    faults = (keeper, "_ids_changed"), (Attachment, "fence")
    for generation, (owner, method) in enumerate(faults, 1):
        errors = fail_first(monkeypatch, owner, method, RuntimeError(method))
        keeper.request_generation(generation)
        wait_until(
            lambda n=generation, errors=errors: not errors and keeper.attachment_generation == n
        )
    assert caplog.text.count("cannot attach rank 0: too many open files") == 1


def test_a_rank_that_cannot_attach_has_nothing_to_fence(start_keeper, monkeypatch):
    monkeypatch.setattr(attachment, "_STARTUP_TIMEOUT_S", 0)
    monkeypatch.setattr(AttachmentKeeper, "_find_group", lambda _: None)
    keeper = start_keeper()
    keeper.request_generation(1)
    wait_until(lambda: keeper.attachment_generation == 1)


def test_an_error_about_the_engines_memory_is_not_blamed_on_the_group(start_keeper, monkeypatch):
    fail_first(monkeypatch, Client, "attach", InvalidLayout("it is not shared", pool="p"), times=99)
    with pytest.raises(InvalidLayout) as raised:
        start_keeper()
    assert str(raised.value) == "kvferry cannot attach rank 0: it is not shared"
    assert raised.value.metadata == {"pool": "p"}


def test_a_group_that_does_not_fit_the_engine_is_named_with_the_cure(start_keeper):
    with pytest.raises(FormatMismatch, match=r"refuses this engine: .* need --ranks 3") as raised:
        start_keeper(ranks=3)
    assert raised.value.metadata == {"field": "ranks"}


def test_a_rank_waits_for_a_busy_leader(start_keeper, monkeypatch):
    errors = fail_first(monkeypatch, Client, "state", LimitExceeded("busy"))
    start_keeper()
    assert not errors


def test_adopting_another_model_id_from_released_daemons_is_logged(
    start_keeper, new_group, caplog, monkeypatch
):
    group, find_group = new_group(host_size="1MiB"), AttachmentKeeper._find_group

    def find_released_group(keeper):
        state = find_group(keeper)
        return replace(state, workers={0: replace(state.workers[0], accepts_identity=False)})

    monkeypatch.setattr(AttachmentKeeper, "_find_group", find_released_group)
    start_keeper(group, ranks=1, model_id="old")
    assert "model id" not in caplog.text
    start_keeper(group, ranks=1, model_id="new")
    assert "keeps the model id old, which differs from this engine's (new)" in caplog.text
    assert not any(pool.identity for pool in group.state().pools.values())
