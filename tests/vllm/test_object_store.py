"""A real vLLM whose private workers have a real S3 server behind them."""

import pytest

from kvferry_bench.vllm_engine import connector_config
from tests.objects.minio import BUCKET, Minio
from tests.vllm.remote_engine import MARKS, B, Engine, prompt, same, wait_idle

pytestmark = [*MARKS, pytest.mark.matrix, pytest.mark.needs("minio")]


def test_an_engine_hits_what_an_engine_that_is_gone_has_uploaded(tmp_path):
    config = connector_config(host_size="256MiB", worker={"object_store": f"s3://{BUCKET}"})
    tokens = prompt("object store")
    with Minio(tmp_path) as minio:
        with Engine(config, minio.environment) as first:
            cold = first.generate(tokens)
            wait_idle(first)
        with Engine(config, minio.environment) as second:
            wait_idle(second)
            warm = second.generate(tokens)
    assert (cold["cached"], warm["cached"], same(warm, cold)) == (0, 4 * B, True)
