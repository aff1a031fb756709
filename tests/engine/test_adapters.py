"""How LoRA adapters are identified by their files."""

import os
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from kvferry_engine.identity import adapters, weights
from kvferry_engine.identity.adapters import Adapter, AdapterIdentities
from tests.engine.faults import fail_first
from tests.support import wait_until


def write_adapter(folder, content=b"weights", number=1, options=()):
    """Write an adapter's files, and return the adapter as a request would describe it."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(content)
    (folder / "adapter_config.json").write_text("{}")
    return Adapter(number, "x", folder, options)


@pytest.fixture
def start_engine(tmp_path, monkeypatch):
    """Make an AdapterIdentities, and wait until the file system's coarse clock is past it."""
    monkeypatch.setattr(adapters, "_CHECK_TIMEOUT_S", 600)

    def start():
        identities, clock = AdapterIdentities(), tmp_path / "clock"
        started_ns = identities._engine_started_ns
        wait_until(lambda: clock.touch() or clock.stat().st_ctime_ns > started_ns)
        return identities

    yield start
    # A thread that outlived its test would run into the next test's injected faults.
    for thread in threading.enumerate():
        if thread.name == "kvferry-adapter":
            thread.join()


def identity_of(identities, adapter):
    results = []
    identities.check(adapter, results.append)
    return wait_until(lambda: identities.poll() or results)[0]


def test_engines_agree_on_an_adapter_only_if_they_would_apply_the_same_weights(
    start_engine, tmp_path
):
    loras = [
        write_adapter(tmp_path / "a"),
        write_adapter(tmp_path / "same"),
        write_adapter(tmp_path / "other", b"other weights"),
        write_adapter(tmp_path / "fused", options=("3D",)),
    ]
    first, *others = (identity_of(start_engine(), lora) for lora in loras)
    assert [identity == first for identity in others] == [True, False, False]


@pytest.mark.parametrize("swap", ["link", "rename"])
def test_old_files_that_are_moved_into_place_are_not_identified_by_their_content(
    start_engine, tmp_path, swap
):
    newer = write_adapter(tmp_path / "newer", b"not what the engine has loaded")
    by_content, identities = identity_of(start_engine(), newer), start_engine()
    if swap == "link":
        (tmp_path / "current").symlink_to(tmp_path / "newer")
    else:
        (tmp_path / "newer").rename(tmp_path / "current")
    assert identity_of(identities, replace(newer, path=tmp_path / "current")) != by_content


def test_an_adapter_that_changes_while_it_is_hashed_has_no_identity(
    start_engine, tmp_path, monkeypatch
):
    lora, digest_of = write_adapter(tmp_path / "a"), weights.digest_of

    def overwrite_and_digest(*arguments, **options):
        write_adapter(tmp_path / "a", b"new weights")
        return digest_of(*arguments, **options)

    monkeypatch.setattr(weights, "digest_of", overwrite_and_digest)
    assert identity_of(start_engine(), lora) is None


def test_adapters_whose_files_hang_block_neither_the_caller_nor_other_adapters(
    start_engine, tmp_path, monkeypatch
):
    hung = [write_adapter(tmp_path / f"hung-{n}", number=n) for n in range(2, 72)]
    healthy, identities = write_adapter(tmp_path / "healthy"), start_engine()
    recovered, stat = threading.Event(), os.stat

    def hanging_stat(path, **options):
        if Path(path).name.startswith("hung-"):
            assert threading.current_thread() is not threading.main_thread()
            recovered.wait()
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", hanging_stat)
    try:
        with monkeypatch.context() as no_wait:
            no_wait.setattr(adapters, "_CHECK_TIMEOUT_S", 0)
            assert {identity_of(identities, lora) for lora in hung} == {None}
        assert identity_of(identities, healthy)
    finally:
        recovered.set()
    assert wait_until(lambda: identity_of(identities, hung[0])) == identity_of(identities, healthy)


def test_an_unexpected_error_in_an_adapters_thread_ends_the_wait(
    start_engine, tmp_path, monkeypatch
):
    lora = write_adapter(tmp_path / "a")
    fail_first(monkeypatch, weights, "digest_of", MemoryError())
    assert identity_of(start_engine(), lora) is None
