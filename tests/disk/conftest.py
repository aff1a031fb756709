import contextlib
import subprocess
from pathlib import Path

import pytest

from tests.support import POOLS, disk, wait_until


class BadDisk:
    """Turns the faults of bad_disk.c on and off."""

    def __init__(self, folder):
        self._folder = folder

    def give(self, fault, number=1):
        (self._folder / fault).write_text(str(number))

    def mend(self, fault):
        (self._folder / fault).unlink(missing_ok=True)

    @contextlib.contextmanager
    def having(self, fault):
        self.give(fault)
        try:
            yield
        finally:
            self.mend(fault)

    def wait_hanging(self):
        wait_until((self._folder / "hanging").exists)


@pytest.fixture(scope="session")
def bad_disk_library(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("build") / "bad_disk.so", "bad_disk.c"
    command = ["cc", "-shared", "-fPIC", "-Wall", "-o", library, source, "-ldl"]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    return library


@pytest.fixture
def bad_disk(cluster, bad_disk_library, tmp_path_factory, monkeypatch):
    """Inject disk faults into the workers that are started after this fixture."""
    folder = tmp_path_factory.mktemp("faults")
    monkeypatch.setenv("LD_PRELOAD", str(bad_disk_library))
    monkeypatch.setenv("BAD_DISK", str(folder))
    return BadDisk(folder)


@pytest.fixture
def disk_group(new_group, tmp_path):
    """Return a function that starts a group whose disk pools are in the test's folder."""
    return lambda ranks=1, **settings: new_group(ranks, **POOLS | disk(tmp_path) | settings)
