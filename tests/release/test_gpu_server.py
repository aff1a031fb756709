"""The project installs and runs on a GPU server: beside the public torch, and with no index."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.needs("make"), pytest.mark.timeout(600)]


def run(*command, **options):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_pins_can_be_installed_beside_the_public_torch():
    # uv reads only the wheels' metadata. It also ignores pip's settings, which may offer a build of
    # torch for the CPU that has none of the public one's pins.
    pinned = run(
        *(sys.executable, "-m", "uv", "pip", "compile", "--python-platform=x86_64-manylinux_2_34"),
        *("--constraint", "constraints.txt", "--all-extras", "pyproject.toml", "-"),
        input="torch\nnvidia-cuda-runtime\n",
    )
    assert "\nnvidia-cudnn" in pinned  # Only the public build needs it.


def test_make_gpu_runs_from_a_small_folder_of_wheels_with_no_index(tmp_path):
    """This environment stands for the server's, and one test of each step for the whole step."""
    wheels, version = tmp_path / "wheels", "{}.{}".format(*sys.version_info)
    places = f"GPU_WHEELS={wheels}", f"GPU_VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable}"
    run("make", "gpu-wheels", f"GPU_PYTHON_VERSION={version}", *places)
    assert sum(wheel.stat().st_size for wheel in wheels.iterdir()) < 50 << 20

    offline = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    chosen = "kind_of_memory or fence_its_worker_without or engines_memory_crosses"
    offline |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1"}
    offline |= {"PYTEST_ADDOPTS": f"-k '{chosen}'"}
    output = run("make", "gpu", "GPU_DRIVER=stand-in", *places, env=offline)
    assert output.count(" passed") == 3
    assert "device to host, shape A" in output
