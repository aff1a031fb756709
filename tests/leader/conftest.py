import pytest

from tests.leader.script import Script


@pytest.fixture
def script():
    """Two ranks, with device blocks 0 to 3 filled."""
    script = Script()
    script.join(0)
    script.join(1)
    script.fill("device", range(4))
    script.core.effects.clear()
    return script
