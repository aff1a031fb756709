"""Hits and handoffs between engines that split one model over their ranks in different ways."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvferry import Client
from kvferry_bench.vllm_engine import connector_config
from kvferry_engine.local_cluster import LocalCluster
from tests.support import PORT, Group
from tests.vllm.families import FAMILIES, LLAMA, Family
from tests.vllm.remote_engine import (
    MARKS,
    B,
    Engine,
    prompt,
    run,
    same,
    vllm_minor_version,
    wait_idle,
)

pytestmark = MARKS
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
# Each case has a model, the options of the engine with two ranks, and that engine's stripe width.
CASES = {
    "two heads on each rank": (Family(LLAMA | {"num_key_value_heads": 4}), TENSOR, 1),
    "one head on each rank": (Family(LLAMA), TENSOR, 1),
    "one head on both ranks": (Family(LLAMA | {"num_key_value_heads": 1}), TENSOR, 2),
    "unequal stages": (Family(LLAMA | {"num_hidden_layers": 3}), PIPELINE, 1),
    "several layer groups": (FAMILIES["Llama 4"], TENSOR, 1),
}
_seeds = itertools.count()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.matrix] * bool(index))
        for index, name in enumerate(CASES)
    ],
)
def engines(request, tmp_path_factory):
    """An engine of one rank, one of two ranks in another group, and one without kvferry."""
    family, parallelism, stripe_width = CASES[request.param]
    if parallelism is PIPELINE and vllm_minor_version() not in FAMILIES["pipeline"].versions:
        pytest.skip("this version of vLLM cannot run a pipeline here")
    options = family.write(tmp_path_factory.mktemp("model"))
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(silence_limit=30))
        client = stack.enter_context(Client(cluster.address))
        groups = [
            Group(client, cluster.add_group(ranks, group=name, host_size="64m", **PORT), name)
            for ranks, name in ((1, "one"), (2, "two"))
        ]
        starting = [
            Engine(connector_config(leader=cluster.address, group="one"), **options),
            Engine(connector_config(leader=cluster.address, group="two"), **options | parallelism),
            Engine(**options),
        ]
        with ThreadPoolExecutor() as threads:
            one, two, plain = threads.map(stack.enter_context, starting)
        wait_idle(two)
        assert groups[1].state().workers[1].stripe_width == stripe_width
        has_own_heads = parallelism is TENSOR and stripe_width == 1
        yield SimpleNamespace(
            one=one, two=two, plain=plain, groups=groups, has_own_heads=has_own_heads
        )


@pytest.fixture(params=["one to two", "two to one"])
def pair(engines, request):
    return [engines.one, engines.two][:: 1 if request.param == "one to two" else -1]


def new_prompt():
    return prompt(f"parallel {next(_seeds)}", 3 * B + 9)


def test_a_prompt_is_handed_off(engines, pair):
    (prefill, decode), tokens = pair, new_prompt()
    wait_idle(prefill)
    output = run(decode, tokens, params=prefill.prefill(tokens))
    assert output["cached"] == len(tokens) - 1
    assert same(output, engines.plain.generate(tokens))


def test_each_engine_hits_the_others_cache_and_its_own(engines, pair):
    (first, second), tokens = pair, new_prompt()
    assert run(first, tokens)["cached"] == 0
    wait_idle(first)
    for group in engines.groups:
        group.assert_drained()
    for engine in (second, first):
        output = run(engine, tokens)
        assert (output["cached"], same(output, engines.plain.generate(tokens))) == (3 * B, True)


def test_a_handoff_with_swapped_heads_is_wrong(engines):
    if not engines.has_own_heads:
        pytest.skip("the ranks do not split the heads")
    tokens = new_prompt()
    wait_idle(engines.two)
    params = engines.two.prefill(tokens)
    engines.two.swap_heads()
    output, expected = run(engines.one, tokens, params=params), engines.plain.generate(tokens)
    assert output["cached"] == len(tokens) - 1
    assert output["tokens"] != expected["tokens"]
