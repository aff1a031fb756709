"""The objects' bytes, and the settings of the object store. No test here makes a request."""

import numpy as np
import pytest

from kvferry import ChecksumMismatch
from kvferry.v1.worker_pb2 import Batch
from kvferry_worker.backends.object_store.object_format import ObjectFormat, ObjectName
from tests.support import ROOT, kvferry

NAME = ObjectName("0" * 32, f"{1:013d}-{2:016x}", 0)
BATCH = Batch(name=NAME.batch, model_digest=7, notes=bytes(range(2 * 48)))
KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "hunter2"}


def written():
    format = ObjectFormat(NAME, 5)
    data = np.arange(format.size(2), dtype=np.uint8)
    format.finish(data.data, BATCH)
    return data


def read(data, name=NAME, block_bytes=5):
    format = ObjectFormat(name, block_bytes)
    batch = format.read_batch(data.data[format.metadata_offset(len(data)) :])
    format.check_blocks(data.data, 0, range(len(batch.notes) // 48))
    return batch


def test_every_changed_bit_and_every_truncation_is_noticed():
    data = written()
    assert read(data) == BATCH
    damaged = [data[:length] for length in range(len(data))]
    for bit in range(8 * len(data)):
        damaged.append(data.copy())
        damaged[-1][bit // 8] ^= 1 << bit % 8
    for each in damaged:
        with pytest.raises(ChecksumMismatch) as caught:
            read(each)
        assert caught.value.metadata["batch"] == NAME.batch


@pytest.mark.parametrize("other", [{"rank": 1}, {"batch": "later"}, {"namespace": "1" * 32}])
def test_an_object_under_another_name_is_damaged(other):
    with pytest.raises(ChecksumMismatch):
        read(written(), NAME._replace(**other))


def test_blocks_that_have_swapped_places_are_damaged():
    data = written()
    data[:26] = np.roll(data[:26], 13)
    with pytest.raises(ChecksumMismatch, match="block 0"):
        read(data)


def test_the_released_objects_are_intact():
    folder = ROOT / "tests/release/objects-v1"
    paths = [path.relative_to(folder) for path in folder.rglob("*.0")]
    batches = [
        read(np.fromfile(folder / path, np.uint8), ObjectName.parse(str(path)), 4160)
        for path in paths
    ]
    assert sum(len(batch.notes) for batch in batches) == 4 * 48


@pytest.mark.parametrize(
    ("url", "environment", "cause"),
    [
        ("bucket/prefix", KEYS, "expected s3://BUCKET"),
        ("s3://bucket/a/../b", KEYS, "expected s3://BUCKET"),
        ("s3://id:hunter2@bucket", KEYS, "expected s3://BUCKET"),
        ("s3://bucket", {}, "needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ("s3://bucket", {"AWS_ACCESS_KEY_ID": "id"}, "--object-store-cloud-credentials"),
        ("s3://bucket", KEYS | {"AWS_ENDPOINT_URL": "http://id:hunter2@127.0.0.1"}, "password"),
        ("s3://bucket", KEYS | {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL must be"),
        ("s3://bucket", KEYS | {"AWS_SESSION_TOKEN": "hunter2\nb"}, "AWS_SESSION_TOKEN must be"),
    ],
)
@pytest.mark.slow
def test_a_worker_refuses_to_start_with_a_bad_url_or_no_keys(url, environment, cause):
    result = kvferry("worker", "--leader=127.0.0.1:1", "--object-store", url, env=environment)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert "hunter2" not in result.stderr
