"""`make release` records what this version promises. It adds, and never takes away."""

import tempfile
from pathlib import Path

from kvferry_worker.backends.disk.header import VERSION
from tests.release import stored, surface

if not (folder := Path(__file__).with_name(f"disk-{VERSION}")).exists():
    with stored.serving(folder, VERSION) as (_, group, cache):
        stored.fill(group, cache)

with tempfile.TemporaryDirectory() as scratch, stored.serving(scratch) as (cluster, group, cache):
    stored.fill(group, cache)
    facts = surface.facts(cluster.daemons)
if surface.RELEASED.exists():
    facts.update(surface.RELEASED.read_text().splitlines())
surface.RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
