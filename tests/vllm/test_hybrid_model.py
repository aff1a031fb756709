"""The connector with a small model that mixes sliding-window and full attention.

The model's weights are random, so the tests compare log-probabilities as well as tokens with those
of a cold run.
"""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kvferry import Client, shared_array
from kvferry_bench.vllm_engine import connector_config
from kvferry_engine.local_cluster import LocalCluster
from tests.support import Group, frozen, restart, wait_until
from tests.vllm.remote_engine import (
    MARKS,
    B,
    Engine,
    can_speculate,
    prompt,
    run,
    same,
    wait_idle,
    write_model,
)

pytestmark = MARKS


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def service():
    with LocalCluster() as cluster, Client(cluster.address) as client:
        yield cluster, Group(client, cluster.add_group(host_size="4m"))


@pytest.fixture(scope="module")
def engine(tiny, service):
    options = {"model": tiny, "enable_lora": True, "max_num_batched_tokens": 100, "max_num_seqs": 4}
    with Engine(connector_config(leader=service[0].address), **options) as engine:
        yield engine


@pytest.mark.parametrize("length", [B, 3 * B + 1, 8 * B - 1, 8 * B, 8 * B + 1])
def test_a_hybrid_model_loads_what_each_kind_of_layer_needs(engine, service, length):
    tokens = prompt(length, length)
    cold = run(engine, tokens)
    warm = run(engine, tokens)
    engine.skip_loads(True)
    control = run(engine, tokens)
    engine.skip_loads(False)
    assert (cold["cached"], warm["cached"]) == (0, min(length // B * B, length - 1))
    assert (same(warm, cold), same(control, cold)) == (True, False)


@pytest.mark.parametrize("length", [8 * B - 1, 8 * B, 8 * B + 1])
def test_a_hybrid_model_hands_off(engine, length):
    tokens = prompt(f"handed {length}", length)
    cold = run(engine, tokens, salt="apart")
    wait_idle(engine)
    taken = engine.generate(tokens, params=engine.prefill(tokens))
    assert (taken["cached"], same(taken, cold)) == (length - 1, True)


def test_an_offer_that_cannot_be_taken_is_declined(engine, service):
    group, tokens = service[1], prompt("refused")
    cold = run(engine, tokens, salt="apart")
    params = engine.prefill(tokens)
    group.client.decline(engine.handoff_id(params))
    # The test makes an offer in the prefill engine's place, with fewer blocks than the take needs.
    params["kvferry"]["secret"] = "0" * 32
    memory = shared_array((1, group.state().workers[0].block_bytes))
    with group.client.attach("sender", memory, format=group.state().format):
        name = engine.handoff_id(params)
        offer = group.client.offer(name, group.blocks("sender", [0]), timeout=100)
        group.wait_for(offers=1)
        assert same(engine.generate(tokens, params=params), cold)
        assert not offer.result(30).taken


def test_a_request_with_an_adapter_is_handed_off(engine, tiny):
    tokens, lora = prompt("adapted and handed"), ("x", 1, str(tiny / "a"))
    cold = run(engine, tokens, lora=lora, salt="apart")
    wait_idle(engine)
    taken = engine.generate(tokens, lora=lora, params=engine.prefill(tokens, lora=lora))
    assert (taken["cached"], same(taken, cold)) == (len(tokens) - 1, True)


def test_an_adapter_whose_files_hang_is_served_without_the_cache(engine, tiny):
    tokens, lora = prompt("hanging"), ("x", 1, str(tiny / "a"))
    cold = run(engine, tokens, lora=lora)
    wait_idle(engine)
    engine.hang_files(str(tiny / "a"))
    hung = run(engine, tokens, lora=lora)
    wait_idle(engine)
    engine.clear_faults()
    assert (hung["cached"], same(hung, cold)) == (0, True)
    wait_until(lambda: run(engine, tokens, lora=lora)["cached"])


def test_a_lookup_that_is_refused_is_not_repeated_at_every_step(engine):
    engine.refuse_lookups()
    run(engine, prompt("looked up"))
    engine.clear_faults()
    assert engine.refused_lookups() == 1


def test_a_prompt_past_the_limit_of_one_call_hits_up_to_it_and_is_seldom_stored_again(engine):
    tokens, new_blocks = prompt("too long", 3 * B - 1), 12
    engine.limit_cache_calls(4)  # Each of the model's two layer groups gets two blocks.
    cold = run(engine, tokens, new=new_blocks * B)
    stores = engine.stores()
    warm = run(engine, [*tokens, *cold["tokens"][: 2 * B]])
    engine.clear_faults()
    assert (warm["cached"], warm["tokens"]) == (2 * B, cold["tokens"][2 * B : 2 * B + 8])
    assert stores <= new_blocks / 2


def test_adapters_are_kept_apart_by_their_weights(engine, tiny):
    tokens = prompt("adapted")
    adapters = [None, ("x", 1, str(tiny / "a")), ("x", 2, str(tiny / "b"))]
    cold = [run(engine, tokens, lora=lora) for lora in adapters]
    warm = [run(engine, tokens, lora=lora) for lora in adapters]
    assert [output["cached"] for output in cold + warm] == [0] * 3 + [4 * B] * 3
    assert all(map(same, warm, cold))
    assert not same(cold[1], cold[2])


def test_an_adapter_whose_files_change_is_no_longer_cached(engine, tiny, tmp_path):
    tokens, lora = prompt("replaced"), ("y", 3, str(shutil.copytree(tiny / "a", tmp_path / "y")))
    assert [run(engine, tokens, lora=lora)["cached"] for _ in range(2)] == [0, 4 * B]
    shutil.copytree(tiny / "b", tmp_path / "y", dirs_exist_ok=True)
    assert [run(engine, tokens, lora=lora)["cached"] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "retention", [True, {"priority": 1, "end": -1}, {"priority": 1, "duration": 1e300}, [[]]]
)
def test_a_retention_that_is_invalid_is_ignored(engine, retention):
    tokens, params = prompt(repr(retention)), {"retention": retention}
    assert [run(engine, tokens, params=params)["cached"] for _ in range(2)] == [0, 4 * B]


def test_a_request_says_how_long_to_keep_its_blocks(engine):
    kept, plain = prompt("kept", 2 * B + 1), prompt("plain", 2 * B + 1)
    run(engine, kept, params={"retention": [{"priority": 90, "end": 2 * B}]})
    run(engine, plain)
    for seed in range(8):
        run(engine, prompt(seed, 15 * B), new=1, params={"retention": 60})
    assert [run(engine, tokens)["cached"] for tokens in (kept, plain)] == [2 * B, 0]


def test_new_weights_under_an_old_path_miss_and_are_then_cached(engine, service, tiny):
    tokens = prompt("retrained")
    before = run(engine, tokens, params={"retention": 100})
    wait_idle(engine)
    weights = tiny / "model.safetensors"
    original, times = weights.read_bytes(), weights.stat()
    weights.unlink()  # The running engine may have the old file mapped.
    write_model(tiny, seed=1)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    with Engine(connector_config(leader=service[0].address), model=tiny) as retrained:
        cold, warm = (run(retrained, tokens, params={"retention": 100}) for _ in range(2))
    assert (cold["cached"], warm["cached"], len(original)) == (0, 4 * B, weights.stat().st_size)
    assert (same(warm, cold), same(cold, before)) == (True, False)


def test_an_engine_attaches_again_after_its_group_has_taken_another_model_id(engine, service):
    cluster, group = service
    format, tokens = replace(group.state().format, model_id="other"), prompt("renamed")
    shape = 1, group.state().workers[0].block_bytes
    with frozen(engine):
        for daemon in reversed(cluster.daemons):
            daemon.kill()
        for daemon in cluster.daemons:
            restart(daemon)
        group.client.wait_ready()
        group.client.attach("other", shared_array(shape), format=format).close()
    wait_until(lambda: engine.generate(tokens, new=1)["cached"])


def test_only_the_blocks_that_vllms_own_cache_lacks_are_loaded(tiny):
    tokens, config = prompt("both", 8 * B + 5), connector_config(host_size="16MiB")
    with Engine(config, model=tiny, enable_prefix_caching=True, async_scheduling=True) as engine:
        cold = run(engine, tokens)
        wait_idle(engine)
        assert engine.reset(connector=False)
        engine.generate(tokens[: 3 * B + 1], new=1)
        warm = engine.generate(tokens)
    assert (cold["cached"], warm["cached"], same(warm, cold)) == (0, 8 * B, True)


def test_a_reset_lasts_through_sleep_and_an_open_offer_does_not_block_preemption(tiny):
    tokens, config = (
        prompt("napping", 2 * B + 1),
        connector_config(host_size="16MiB", handoff_timeout=600),
    )
    with Engine(config, model=tiny, num_gpu_blocks_override=24, max_model_len=8 * B) as engine:
        cold = run(engine, tokens, salt="apart")
        run(engine, tokens)
        wait_idle(engine)
        assert engine.reset()
        engine.add("runs on", tokens, salt="apart")
        engine.step(3)
        engine.sleep_and_wake()
        assert same(engine.finish()["runs on"], cold)
        assert run(engine, tokens)["cached"] == 0
        engine.add("prefilled before a reset", tokens, params=engine.prefill(tokens))
        engine.reset()
        assert engine.finish()["prefilled before a reset"]["cached"] == 0
        engine.prefill(tokens)
        for name in "abc":
            engine.add(name, prompt(name, B), new=5 * B)
        wait_until(lambda: engine.status()["preempted"])


def test_speculative_tokens_are_never_stored(tiny):
    if not can_speculate():
        pytest.skip("this version of vLLM cannot speculate on a CPU")
    speculation = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 2}
    tokens = prompt("guessed", 7) * 5
    with Engine(
        connector_config(host_size="16MiB"), model=tiny, speculative_config=speculation
    ) as engine:
        turn = [*tokens, *run(engine, tokens, new=4 * B + 9)["tokens"], 7]
        warm, cold = run(engine, turn), run(engine, turn, salt="apart")
    assert (warm["cached"], same(warm, cold)) == (5 * B, True)


def daemons_under(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [child for listed in lists for child in listed.read_text().split()]
    return list(filter(is_daemon, children)) + [d for c in children for d in daemons_under(c)]


def is_daemon(pid):
    with contextlib.suppress(OSError):
        return b"kvferry_cli" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def test_two_ranks_start_their_own_daemons_which_end_with_them(tiny):
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "OMP_NUM_THREADS": "1"}
    tokens, config = prompt("split", 8 * B), connector_config(host_size="16MiB")
    with Engine(config, environment, model=tiny, tensor_parallel_size=2) as engine:
        daemons = daemons_under(engine.process.pid)
        assert len(daemons) == 3
        cold = engine.generate(tokens)
        engine.generate(prompt("which overwrites it", 15 * B))
        warm = engine.generate(tokens)
        assert (cold["cached"], warm["cached"], same(warm, cold)) == (0, 8 * B - 1, True)
    wait_until(lambda: not any(map(is_daemon, daemons)))


def test_a_request_that_waits_while_the_leader_is_frozen_misses_each_time_it_is_asked(
    tiny, service
):
    config, tokens = connector_config(leader=service[0].address), prompt("waits", 6 * B)
    with Engine(config, model=tiny, num_gpu_blocks_override=24, max_model_len=8 * B) as engine:
        cold = run(engine, tokens)
        wait_idle(engine)
        with frozen(service[0].leader):
            engine.add("takes all the memory", prompt("first", 6 * B), new=B)
            engine.add("waits", tokens)
            output = engine.finish()["waits"]
    service[1].client.wait_ready()
    assert (output["cached"], same(output, cold)) == (0, True)


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({"kv_load_failure_policy": "fail"}, {}, 'add "kv_load_failure_policy": "recompute"'),
        ({}, {"pipeline_parallel_size": 2}, "it has 1 ranks, and the engine has 2"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start(
    engine, service, tiny, tmp_path, config, options, words
):
    config = connector_config(leader=service[0].address) | config
    with (tmp_path / "log").open("w") as log, pytest.raises(ChildProcessError):
        with Engine(config, stderr=log, model=tiny, **options):
            pass
    assert words in (tmp_path / "log").read_text()
