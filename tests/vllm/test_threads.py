"""The connector's background threads. These modules do not import vLLM, so neither do the tests."""

import importlib
import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvferry import Client, Format, LimitExceeded, shared_array
from tests.support import BLOCK_BYTES, wait_until


@pytest.fixture(scope="module")
def load():
    """Imports a module of the connector, without the package's own import of vLLM."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("kvferry_vllm"))
    sys.modules["kvferry_vllm"] = package
    yield lambda name: importlib.import_module(f"kvferry_vllm.{name}")
    for name in [name for name in sys.modules if name.startswith("kvferry_vllm")]:
        del sys.modules[name]


def fail_first(monkeypatch, owner, name, error, times=2):
    """Makes a function raise the first few times. Returns the errors that are still to come."""
    works, errors = getattr(owner, name), [error] * times

    def fails(*arguments, **options):
        if errors:
            raise errors.pop()
        return works(*arguments, **options)

    monkeypatch.setattr(owner, name, fails)
    return errors


def write_adapter(folder, weights=b"weights", number=1, **fields):
    """Returns what stands for its LoRARequest."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(weights)
    (folder / "adapter_config.json").write_text("{}")
    flags = {"is_3d_lora_weight": False, "load_inplace": False} | fields
    return SimpleNamespace(lora_name="x", lora_int_id=number, lora_path=str(folder), **flags)


@pytest.fixture
def start_adapters(load, tmp_path, monkeypatch):
    """Makes an engine's Adapters, at a time that the file system's coarse clock has passed too."""
    module = load("adapters")
    monkeypatch.setattr(module, "_PATIENCE_S", 600)

    def start():
        adapters, clock = module.Adapters(), tmp_path / "clock"
        wait_until(lambda: clock.touch() or clock.stat().st_ctime_ns > adapters._started_ns)
        return adapters

    return start


def name_of(adapters, lora):
    names = []
    adapters.check(lora, names.append)
    return wait_until(lambda: adapters.poll() or names)[0]


def test_engines_agree_on_an_adapters_name_only_if_they_would_apply_the_same(
    start_adapters, tmp_path
):
    loras = [
        write_adapter(tmp_path / "a"),
        write_adapter(tmp_path / "same"),
        write_adapter(tmp_path / "other", b"other weights"),
        write_adapter(tmp_path / "fused", is_3d_lora_weight=True),
    ]
    first, *others = (name_of(start_adapters(), lora) for lora in loras)
    assert [name == first for name in others] == [True, False, False]


@pytest.mark.parametrize("swap", ["link", "rename"])
def test_an_old_adapter_that_takes_anothers_place_is_not_named_by_its_content(
    start_adapters, tmp_path, swap
):
    newer = write_adapter(tmp_path / "newer", b"not what vLLM has loaded")
    by_content, adapters = name_of(start_adapters(), newer), start_adapters()
    if swap == "link":
        (tmp_path / "current").symlink_to(tmp_path / "newer")
    else:
        (tmp_path / "newer").rename(tmp_path / "current")
    newer.lora_path = str(tmp_path / "current")
    assert name_of(adapters, newer) != by_content


def test_an_adapter_that_changes_while_it_is_hashed_has_no_name(
    load, start_adapters, tmp_path, monkeypatch
):
    lora, digest_of = write_adapter(tmp_path / "a"), load("weights").digest_of

    def overwrite_and_digest(*arguments, **options):
        write_adapter(tmp_path / "a", b"new weights")
        return digest_of(*arguments, **options)

    monkeypatch.setattr(load("weights"), "digest_of", overwrite_and_digest)
    assert name_of(start_adapters(), lora) is None


def test_adapters_whose_files_hang_hold_up_neither_the_caller_nor_other_adapters(
    load, start_adapters, tmp_path, monkeypatch
):
    hung = [write_adapter(tmp_path / f"hung-{n}", number=n) for n in range(2, 72)]
    sound, adapters = write_adapter(tmp_path / "sound"), start_adapters()
    mended, stat = threading.Event(), os.stat

    def hanging_stat(path, **options):
        if Path(path).name.startswith("hung-"):
            assert threading.current_thread() is not threading.main_thread()
            mended.wait()
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", hanging_stat)
    try:
        with monkeypatch.context() as impatient:
            impatient.setattr(load("adapters"), "_PATIENCE_S", 0)
            assert {name_of(adapters, lora) for lora in hung} == {None}
        assert name_of(adapters, sound)
    finally:
        mended.set()
    assert wait_until(lambda: name_of(adapters, hung[0])) == name_of(adapters, sound)


def test_an_unexpected_error_in_an_adapters_thread_ends_the_wait(
    load, start_adapters, tmp_path, monkeypatch
):
    lora = write_adapter(tmp_path / "a")
    fail_first(monkeypatch, load("weights"), "digest_of", MemoryError())
    assert name_of(start_adapters(), lora) is None


@pytest.fixture
def lend(load, group, monkeypatch):
    """Makes a Lender for rank 0 of the shared group, with a client of its own."""
    lenders, module = [], load("lending")
    monkeypatch.setattr(module, "_RETRY_AFTER_S", 0.01)

    def start():
        views, place = [shared_array((4, BLOCK_BYTES))], (group.name, 0, 2)
        pool_in = f"lent-{id(views)}.{{}}".format
        lenders.append(module.Lender(group.client, place, pool_in, views, Format()))
        return lenders[-1]

    yield start
    for lender in lenders:
        lender.close()


def test_a_rank_attaches_and_fences_in_spite_of_unexpected_errors(lend, load, monkeypatch, caplog):
    errors = fail_first(monkeypatch, Client, "attach", OSError("too many open files"))
    lender = lend()
    wait_until(lambda: not errors)
    for era, method in enumerate(("_is_shut_out", "fence"), 1):
        owner = lender if method == "_is_shut_out" else load("lending").Attachment
        errors = fail_first(monkeypatch, owner, method, RuntimeError(method))
        lender.move_to(era)
        wait_until(lambda era=era, errors=errors: not errors and lender.era == era)
    assert caplog.text.count("cannot attach rank 0: too many open files") == 1


def test_a_rank_that_cannot_attach_has_nothing_to_fence(lend, load, monkeypatch):
    monkeypatch.setattr(load("lending"), "_START_PATIENCE_S", 0)
    monkeypatch.setattr(load("lending").Lender, "_find_group", lambda _: None)
    lender = lend()
    lender.move_to(1)
    wait_until(lambda: lender.era == 1)


@pytest.fixture
def link(load, cluster, new_group):
    group, greeting = new_group(), SimpleNamespace(pool_in=lambda era: "device")
    group.client.wait_ready(group.name)
    link = load("link").Link(Client(cluster.address), group.name, greeting, block_tokens=4)
    yield link
    link.close()


def test_the_cache_is_opened_again_in_spite_of_unexpected_errors(link, monkeypatch):
    errors = fail_first(monkeypatch, link.client, "state", OSError("too many open files"))
    link.failed(TimeoutError())
    wait_until(lambda: link.cache and not errors)


def test_a_decline_is_repeated_until_the_leader_hears_it(link, group, monkeypatch):
    group.fill("device", [0])
    offer = group.client.offer("repeated", group.blocks("device", [0]), timeout=100)
    fail_first(monkeypatch, link.client, "decline", LimitExceeded("transfers_in_flight"))
    link.decline("repeated")
    assert not offer.result(30).taken


@pytest.mark.slow
def test_a_private_daemon_is_started_again_though_the_first_try_fails(load, monkeypatch):
    monkeypatch.setattr(load("private"), "_RESTART_AFTER_S", 0.01)
    leader = load("private").PrivateDaemon("leader", "token", listen="127.0.0.1:0")
    try:
        errors = fail_first(monkeypatch, subprocess, "Popen", BlockingIOError())
        (first := leader._process).kill()
        wait_until(lambda: not errors and leader._process is not first)
        assert leader.address.encode() in leader._process.stdout.readline()
    finally:
        leader.close()
