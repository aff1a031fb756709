"""How a connector reports wrong settings."""

import pytest

from kvferry import InvalidRequest
from kvferry_engine.settings import EngineSettings


@pytest.mark.parametrize(
    ("values", "start"),
    [
        ({"leader": "127.0.0.1:1", "host_size": "1GiB"}, "an engine with a leader starts no"),
        ({"leader": "127.0.0.1:1", "worker": {}}, "an engine with a leader starts no"),
        ({"model_id": ""}, "model_id: "),
    ],
)
def test_an_error_starts_with_its_setting_only_if_it_concerns_one(values, start):
    with pytest.raises(InvalidRequest, match=f"^kvferry's settings: {start}"):
        EngineSettings.read(values)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"worker": {"rank": 1}}, "rank cannot be set, since it follows from the engine's"),
        ({"worker": {"block_bytes": 1}}, "block_bytes cannot be set, since the workers take"),
        ({"worker": {"token": "secret"}}, "token cannot be set"),
        ({"worker": {"threads": 2}}, "a worker has no threads, but has .*copy_threads"),
        ({"worker": {"copy_threads": 0}}, "copy_threads: .* greater than or equal to 1"),
        ({"host_size": "plenty"}, "host_size: expected a size such as"),
        ({"worker": {"disk_size": "1GiB"}}, "needs both --disk-size and --disk-dir"),
        ({"host_size": 1, "worker": {"host_size": 2}}, "host_size inside or outside worker"),
    ],
)
def test_a_wrong_setting_of_the_private_workers_is_named(values, words):
    with pytest.raises(InvalidRequest, match=words) as raised:
        EngineSettings.read(values)
    assert "secret" not in str(raised.value)


def test_a_disk_pool_may_be_described_partly_inside_the_workers_settings():
    settings = EngineSettings.read({"disk_size": "1GiB", "worker": {"disk_dir": "cache"}})
    assert settings.for_private_workers() == {"disk_size": "1GiB", "disk_dir": "cache"}
