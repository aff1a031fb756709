"""What earlier releases promised still holds. `make lint` checks the protocol."""

import shutil
from pathlib import Path

import pytest

from kvferry_worker.disk.header import VERSION
from tests.release import stored, surface


def test_the_public_surface_only_grows_and_is_recorded(tmp_path):
    with stored.serving(tmp_path) as (cluster, group, cache):
        stored.fill(group, cache)
        facts = surface.facts(cluster.daemons)
    released = set(surface.RELEASED.read_text().splitlines())
    assert sorted(released - facts) == [], "these were promised"
    assert sorted(facts - released) == [], "these are new: make them private, or run make release"


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_disk_pool_of_each_format_opens_whole(version, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name(f"disk-{version}"), tmp_path / "disk")
    with stored.serving(folder) as (_, group, cache):
        stored.check(group, cache)
