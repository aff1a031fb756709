"""What a client does in a forked child. The forks happen in forking_engine.py."""

import os
import subprocess
import sys

import grpc
import pytest

from tests.cache.conftest import SMALL
from tests.support import ROOT


@pytest.fixture(scope="module")
def run_engine(cluster):
    (worker,) = cluster.add_group(group="forking", log_level="error", **SMALL)

    def run(scenario, **variables):
        command = [sys.executable, "-m", "tests.service.forking_engine", cluster.address, scenario]
        environment = os.environ | variables
        engine = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=110
        )
        assert (engine.returncode, "Traceback" in engine.stderr) == (0, False), engine.stderr
        return engine.stdout.split()

    yield run
    worker.kill()


def test_nothing_inherited_hangs_in_a_child_and_the_parent_is_unharmed(run_engine):
    assert run_engine("inherited") == ["0", "0", "0"]


def test_a_child_can_use_a_client_that_its_parent_has_not_if_grpc_allows(run_engine):
    recent = tuple(map(int, grpc.__version__.split(".")[:2])) >= (1, 86)
    assert run_engine("new-client") == ["read" if recent else "UNSUPPORTED"] * 2


def test_a_child_is_refused_at_once_if_grpc_cannot_connect_there(run_engine):
    assert run_engine("new-client", GRPC_ENABLE_FORK_SUPPORT="0") == ["UNSUPPORTED"] * 2
