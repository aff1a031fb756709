"""`make release` records what this version promises. It adds, and never takes away."""

import os
import tempfile
from pathlib import Path

from kvferry_worker.backends.disk.header import VERSION
from kvferry_worker.backends.object_store.object_format import ROOT
from tests.objects.minio import BUCKET, Minio
from tests.release import stored, surface

if not (folder := Path(__file__).with_name(f"disk-{VERSION}")).exists():
    with stored.serving(folder, VERSION) as (_, group, cache):
        stored.fill(group, cache)

if not (folder := Path(__file__).with_name(f"objects-{ROOT}")).exists():
    with tempfile.TemporaryDirectory() as scratch, Minio(Path(scratch)) as minio:
        os.environ.update(minio.environment)
        with stored.serving(scratch, VERSION, object_store=f"s3://{BUCKET}") as (_, group, cache):
            stored.fill(group, cache)
        for entry in minio.store().list().collect():
            (path := folder / entry["path"]).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(minio.store().get(entry["path"]).bytes())

with tempfile.TemporaryDirectory() as scratch, stored.serving(scratch) as (cluster, group, cache):
    stored.fill(group, cache)
    facts = surface.facts(cluster.daemons)
if surface.RELEASED.exists():
    facts.update(surface.RELEASED.read_text().splitlines())
surface.RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
