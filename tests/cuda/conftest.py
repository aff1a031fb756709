import pytest

from tests.cuda.stand_in import Faults


@pytest.fixture(autouse=True)
def only_when_asked_for(pytestconfig):
    if not pytestconfig.getoption("cuda"):
        pytest.skip("run `make test-cuda`, or with a GPU `make gpu`")


@pytest.fixture
def stand_in(pytestconfig, cluster, tmp_path_factory, monkeypatch):
    """Inject CUDA faults into the workers that are started after this fixture."""
    if pytestconfig.getoption("cuda") != "stand-in":
        pytest.skip("a real driver cannot be made to do this")
    monkeypatch.setenv("CUDA_STAND_IN", str(folder := tmp_path_factory.mktemp("faults")))
    return Faults(folder)
