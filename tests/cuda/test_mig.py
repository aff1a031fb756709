"""A MIG device is told apart from the others on its GPU. Only the stand-in driver has any."""

import os
import subprocess
import sys

import pytest

from kvferry.memory import cuda
from tests.support import BLOCK_BYTES, ROOT

FIRST = "MIG-f2f2f200-f2f2-f2f2-f2f2-f2f2f2f2f2f2"
SECOND = "MIG-f3f3f300-f3f3-f3f3-f3f3-f3f3f3f3f3f3"

pytestmark = pytest.mark.usefixtures("stand_in")


def run_on(devices, script):
    """Run a script in a process that sees these devices, and return what it prints."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": devices}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=ROOT, env=env, text=True).strip()


@pytest.fixture
def attach(cluster, new_group, monkeypatch):
    """Has an engine attach and store a block. It returns "stored", or the refusal."""

    def run(engine_sees, worker_sees, prelude=""):
        with monkeypatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", worker_sees)
            group = new_group()
        script = f"""
import kvferry
from kvferry.memory import cuda
from tests.cuda.arrays import GpuArray
from tests.support import Group
{prelude}
memory = GpuArray((1, {BLOCK_BYTES}))
memory[:] = 7
with kvferry.Client({cluster.address!r}) as client:
    try:
        client.attach("engine", memory, group={group.name!r})
    except kvferry.InvalidLayout as error:
        print(error)
    else:
        Group(client, [], {group.name!r}).copy("engine", [0], "host", [0]).result()
        print("stored")
"""
        outcome = run_on(engine_sees, script)
        if outcome == "stored":
            assert group.read("host", [0]) == [b"\7" * BLOCK_BYTES]
        return outcome

    return run


def test_a_worker_finds_the_engines_device_among_those_of_one_gpu(attach):
    assert attach(engine_sees=SECOND, worker_sees=f"{FIRST},{SECOND}") == "stored"


def test_a_worker_on_another_device_of_the_same_gpu_names_the_engines(attach):
    assert f"{SECOND}: check its CUDA_VISIBLE_DEVICES" in attach(SECOND, worker_sees=FIRST)


def test_an_older_client_that_names_the_whole_gpu_still_attaches(attach):
    if not hasattr(cuda.driver(), "cuDeviceGetUuid_v2"):
        pytest.skip("only with cuda-bindings 12 do older clients name the whole GPU")
    older = "cuda.uuid_of = lambda ordinal: bytes(cuda.call('cuDeviceGetUuid', ordinal).bytes)"
    assert attach(SECOND, worker_sees=SECOND, prelude=older) == "stored"
