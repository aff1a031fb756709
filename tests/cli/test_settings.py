import os
from typing import Annotated

import pytest
import typer
from pydantic import Field

from kvferry import Blocks, InvalidRequest, LimitExceeded
from kvferry.daemon.settings import Settings, StartupError, parse_size
from kvferry_cli.options import add_command
from kvferry_cli.sources import ONLY_A_FLAG, load_settings
from kvferry_cli.transfer import parse_blocks
from kvferry_cli.up import UpSettings
from kvferry_worker.settings import WorkerSettings


def worker_settings(*arguments):
    seen = []

    def run(settings: WorkerSettings) -> None:
        seen.append(settings)

    add_command(app := typer.Typer(), "worker", run)
    app(list(map(str, arguments)), standalone_mode=False)
    return seen[0]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64GiB", 64 << 30),
        ("64 GB", 64 * 10**9),
        ("1.5T", 3 << 39),
        ("512m", 512 << 20),
        ("2Gi", 2 << 30),
        (" 4 kib ", 4096),
        (".5gb", 5 * 10**8),
        ("1_000", 1000),
        ("12B", 12),
        ("8\N{NO-BREAK SPACE}MiB", 8 << 20),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1G", "1,5G", "1.5", "5 parsecs", "1e9", "1GG"])
def test_a_size_that_might_mean_something_else_is_refused(text):
    with pytest.raises(ValueError, match=r"such as|needs a unit"):
        parse_size(text)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "kvferry.toml").write_text(
        'group = "file"\nranks = 4\nhost-size = "1k"\ndevice_size = 7\nlisten = "127.0.0.1:1"\n'
        "[worker]\ndevice_size = 9\n[leader]\nranks = 9\n"
    )
    monkeypatch.setenv("KVFERRY_CONFIG", str(file))
    monkeypatch.setenv("KVFERRY_GROUP", "variable")
    monkeypatch.setenv("KVFERRY_RANKS", "3")
    monkeypatch.setenv("KVFERRY_HOST_SIZE", "")
    monkeypatch.setenv("KVFERRY_LEADER_PORT", "tcp://127.0.0.1:7420")
    settings = worker_settings("--group", "flag")
    assert (settings.group, settings.ranks) == ("flag", 3)
    assert (settings.host_size, settings.device_size) == (1024, 9)


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, capsys):
    text = '\n# café\nhost_size = "2 GiB"\n\nsocket_mode = 660\nhost_sise = 1\n'
    (file := tmp_path / "kvferry.toml").write_text(text, "utf-8-sig", newline="\r\n")
    settings = worker_settings("--config", file)
    assert (settings.host_size, settings.socket_mode) == (2 << 30, "660")
    assert "ignoring 'host_sise'" in capsys.readouterr().err


def test_a_wrong_value_is_traced_to_where_it_was_given(monkeypatch):
    monkeypatch.setenv("KVFERRY_RANKS", "many")
    with pytest.raises(StartupError, match="KVFERRY_RANKS cannot be 'many'"):
        worker_settings()


def test_everything_listens_on_loopback_by_default():
    settings = UpSettings()
    addresses = settings.listen, settings.metrics, settings.worker_metrics, WorkerSettings().metrics
    assert all(address.startswith("127.0.0.1:") for address in addresses)


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("device:0-3", Blocks("device", [0, 1, 2, 3])),
        ("decode/host:8, 2 - 3", Blocks("host", [8, 2, 3], "decode")),
        ("host:", Blocks("host", [])),
    ],
)
def test_ranges_include_both_ends(text, blocks):
    assert parse_blocks(text) == blocks


@pytest.mark.parametrize("text", ["host", "host:3-1", "host:-1", "host:a", "a/b/c:1", ":1"])
def test_blocks_that_cannot_be_read_are_refused(text):
    with pytest.raises(InvalidRequest):
        parse_blocks(text)


def test_an_enormous_range_is_refused_before_it_is_made():
    with pytest.raises(LimitExceeded):
        parse_blocks("host:0-99999999999")


def test_a_wrong_value_in_the_file_is_named_as_it_was_written(tmp_path):
    (file := tmp_path / "kvferry.toml").write_text("[worker]\nCopy-Threads = true\n")
    with pytest.raises(StartupError, match=r"Copy-Threads in .*kvferry\.toml cannot be 'true'"):
        worker_settings("--config", file)


def test_the_file_may_be_a_pipe():
    read_end, write_end = os.pipe()
    os.write(write_end, b"ranks = 3\n")
    os.close(write_end)
    with open(read_end):  # noqa: PTH123
        assert worker_settings("--config", f"/dev/fd/{read_end}").ranks == 3


def test_values_reach_the_settings_as_they_were_typed(monkeypatch):
    monkeypatch.setenv("KVFERRY_SHARING_DOMAIN", "null")
    monkeypatch.setenv("kvferry_ranks", "3")
    settings = worker_settings("--group", "None", "--model-id", "-x")
    assert (settings.sharing_domain, settings.group, settings.model_id) == ("null", "None", "-x")
    assert settings.ranks == 1


def test_a_flag_only_setting_ignores_its_variable_and_its_key(tmp_path, monkeypatch):
    class Example(Settings):
        leader: Annotated[str | None, ONLY_A_FLAG] = None
        as_json: bool = Field(False, alias="json")

    def run(settings: Example) -> None:
        pass

    (file := tmp_path / "kvferry.toml").write_text('leader = "file"\n')
    monkeypatch.setenv("KVFERRY_LEADER", "variable")
    monkeypatch.setenv("KVFERRY_JSON", "true")
    assert load_settings("demo", run, {}, file) == Example(json=True)
    assert load_settings("demo", run, {"leader": "flag"}, file).leader == "flag"


def test_settings_constructed_in_python_do_not_read_the_environment(monkeypatch):
    monkeypatch.setenv("KVFERRY_RANKS", "3")
    monkeypatch.setenv("KVFERRY_TOKEN", "secret")
    assert (WorkerSettings().ranks, WorkerSettings().read_token()) == (1, None)
    assert (worker_settings().ranks, worker_settings().read_token()) == (3, "secret")
