"""How a connector reports wrong settings."""

import pytest

from kvferry import InvalidRequest
from kvferry_engine.settings import EngineSettings


@pytest.mark.parametrize(
    ("values", "start"),
    [
        ({"leader": "127.0.0.1:1", "host_size": "1GiB"}, "an engine with a leader starts no"),
        ({"model_id": ""}, "model_id: "),
    ],
)
def test_an_error_starts_with_its_setting_only_if_it_concerns_one(values, start):
    with pytest.raises(InvalidRequest, match=f"^kvferry's settings: {start}"):
        EngineSettings.read(values)
