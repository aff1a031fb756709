"""The demo runs from each kind of install, in a new environment away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.needs("git"), pytest.mark.timeout(600)]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of what is tracked here, with a wheel built from its source distribution."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in (["init"], ["add", "."], [*author, "commit", "--message", "Test"]):
        run("git", *step, cwd=folder)
    run(sys.executable, "-m", "build", folder)
    return folder


@pytest.mark.parametrize("kind", ["wheel", "source with no compiler", "git"])
def test_the_demo_runs(source, tmp_path, kind):
    what, environment = {
        "wheel": (*source.glob("dist/*-abi3-*.whl"), {}),
        "source with no compiler": (*source.glob("dist/*.tar.gz"), {"CC": "/nowhere/cc"}),
        "git": (f"git+{source.as_uri()}", {}),
    }[kind]
    run(sys.executable, "-m", "venv", tmp_path)
    pinned = "--constraint", ROOT / "constraints.txt"
    run(tmp_path / "bin/pip", "install", "--quiet", *pinned, what, env=os.environ | environment)
    run(tmp_path / "bin/kvferry", "demo", cwd=tmp_path)
    installed = {path.name for path in tmp_path.glob("lib/*/site-packages/kvferry*/**/*")}
    assert {"LICENSE", "py.typed", "copy_blocks.cu", "connector.py"} <= installed
    assert ("_native.abi3.so" in installed) == ("CC" not in environment)
