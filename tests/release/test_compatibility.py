"""What earlier releases promised still holds. `make lint` checks the protocol."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kvferry_worker.backends.disk.header import HEADER_BYTES, VERSION, Header
from tests.release import stored, surface
from tests.support import LATER_FIELD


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
    with stored.serving(folder, version) as (_, group, cache):
        stored.check(group, cache)


def test_a_cache_is_not_served_under_a_charter_from_a_later_version(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name(f"disk-{VERSION}"), tmp_path / "disk")
    for path in folder.iterdir():
        with path.open("r+b") as file:
            header = Header.decode(file.read(HEADER_BYTES))
            file.seek(0)
            file.write(replace(header, memo=header.memo + LATER_FIELD.hex()).encode())
    with stored.serving(folder, VERSION) as (_, group, _):
        assert group.state().cache.tiers["disk"].used == 0
