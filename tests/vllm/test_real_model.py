"""Compares SmolLM2 with and without the connector, in a real vLLM with its prefix cache off."""

import itertools
from collections import Counter

import pytest

from kvferry import Client
from kvferry_bench.vllm_engine import connector_config
from kvferry_engine.local_cluster import Daemon, LocalCluster
from tests.support import PORT, Group, frozen, metric, restart, wait_until
from tests.vllm.remote_engine import MARKS, B, Engine, prompt, same, wait_idle

pytestmark = MARKS
LENGTHS = 1, B - 1, B, B + 1, 2 * B, 2 * B + 1
_seeds = itertools.count()


@pytest.fixture(scope="module")
def plain():
    with Engine() as engine:
        yield engine


@pytest.fixture
def case(plain):
    """Make a prompt that no engine has seen, and return it with its correct output."""

    def make(length=150, **options):
        tokens = prompt(next(_seeds), length)
        return tokens, plain.generate(tokens, **options)

    return make


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with LocalCluster(silence_limit=10) as cluster, Client(cluster.address) as client:
        disk = {"disk_dir": tmp_path_factory.mktemp("disk"), "disk_size": "1g"}
        yield cluster, Group(client, cluster.add_group(host_size="1g", **disk, **PORT))


@pytest.fixture(scope="module")
def started(service):
    with Engine(connector_config(leader=service[0].address)) as engine:
        yield engine


@pytest.fixture
def engine(started, service):
    wait_idle(started)
    yield started
    wait_idle(started)
    service[1].assert_drained()


def store(engine, service, tokens):
    output = engine.generate(tokens)
    wait_idle(engine)
    service[1].assert_drained()
    return output


def test_loaded_kv_gives_the_same_output_and_a_skipped_load_does_not(engine, service, case):
    tokens, expected = case()
    cold = store(engine, service, tokens)
    warm = store(engine, service, tokens)
    assert (cold["cached"], warm["cached"]) == (0, 4 * B)
    assert (same(cold, expected), same(warm, expected)) == (True, True)
    engine.skip_loads(True)
    control = engine.generate(tokens)
    engine.skip_loads(False)
    assert (control["cached"], control["tokens"] == expected["tokens"]) == (4 * B, False)


@pytest.mark.parametrize("length", LENGTHS)
def test_prompts_around_the_block_size(engine, service, case, length):
    tokens, expected = case(length)
    store(engine, service, tokens)
    warm = engine.generate(tokens)
    assert same(warm, expected)
    assert warm["cached"] == min(length // B * B, length - 1)


def test_generated_tokens_are_hit_too_and_steps_between_blocks_send_nothing(engine, service, plain):
    def calls():
        totals = service[1].state().cache
        return metric(
            service[0].leader, "kvferry_transfers_total", route="device_to_host"
        ), totals.skipped_blocks

    tokens, before = prompt("chat", B + 2), calls()
    turn = [*tokens, *engine.generate(tokens, new=2 * B)["tokens"], 7]
    wait_idle(engine)
    assert calls() == (before[0] + 3, before[1])
    answer = engine.generate(turn)
    assert (answer["cached"], same(answer, plain.generate(turn))) == (3 * B, True)


def test_salts_are_kept_apart(engine):
    tokens, hits = prompt("salted", B + 1), []
    for salt in ("a", "b", None, "a"):
        hits.append(engine.generate(tokens, salt=salt, new=1)["cached"])
        wait_idle(engine)
    assert hits == [0, 0, 0, B]


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "worker"])
def test_killing_a_daemon_mid_run_costs_only_time_and_the_engine_reconnects(
    engine, service, case, victim
):
    (old, old_output), (new, new_output) = case(), case(5 * B - 1, new=B)
    store(engine, service, old)
    daemon = service[0].daemons[victim]
    # The slow prefill comes first, so that the worker is not frozen for long enough to be lost.
    engine.add("stores", new, new=B)
    wait_until(lambda: engine.status()["held"])
    service[1].assert_drained()
    service[1].workers[0].freeze()  # This keeps a load and a store in flight.
    engine.add("loads", old)
    wait_until(lambda: engine.status()["loading"] and service[1].state().running == 2)
    daemon.kill()
    service[1].workers[0].thaw()
    outputs = engine.finish()
    assert same(outputs["loads"], old_output)
    assert same(outputs["stores"], new_output)
    assert same(engine.generate(old), old_output)
    # A fence needs no leader, so the blocks come back even if the leader is the victim.
    wait_until(lambda: engine.status()["held"] == 0)
    restart(daemon)
    wait_until(lambda: wait_idle(engine) or engine.generate(old, new=1)["cached"])
    again = engine.generate(old)
    assert (again["cached"], same(again, old_output)) == (4 * B, True)


def test_blocks_that_a_frozen_worker_may_touch_wait_for_it_and_the_rest_go_on(
    engine, service, case
):
    (old, old_output), (new, new_output) = case(), case(B - 10)
    store(engine, service, old)
    with frozen(service[1].workers[0]):
        engine.add("waits", old)
        engine.add("is aborted", old)
        wait_until(lambda: engine.status()["loading"] == 2)
        engine.abort("is aborted")
        wait_until(lambda: not engine.status()["connected"])
        engine.add("goes on", new)
        wait_until(lambda: engine.step() == ["waits"])
        assert engine.status()["held"] == 2 * 4
    outputs = engine.finish()
    assert same(outputs["waits"], old_output)
    assert same(outputs["goes on"], new_output)


def test_a_frozen_leader_delays_no_request_for_long(engine, service, case):
    tokens, expected = case(B + 1)
    with frozen(service[0].leader):
        assert same(engine.generate(tokens), expected)
    service[1].client.wait_ready()


def test_a_damaged_disk_block_is_computed_again(engine, service, case):
    tokens, expected = case()
    service[1].open_cache(block_tokens=B, reset=True)
    store(engine, service, tokens)
    worker = service[1].workers[0]
    size = service[1].state().workers[0].block_bytes
    worker.kill()
    [data] = [f for f in worker.settings["disk_dir"].iterdir() if f.stat().st_size > 4 * size]
    with data.open("r+b") as file:
        file.seek(3 * size + 5)  # The header occupies the first slot.
        file.write(b"damage")
    wait_until(
        lambda: engine.generate(prompt("probe", B), new=1) and not engine.status()["connected"]
    )
    restart(worker)
    wait_idle(engine)
    output = engine.generate(tokens)
    assert metric(worker, "kvferry_worker_disk_blocks_lost_total") == 1
    assert (same(output, expected), output["cached"]) == (True, 2 * B)


def test_hits_are_shared_and_survive_restarts_of_the_engine_and_the_daemons(engine, service, case):
    (tokens, expected), config = case(), connector_config(leader=service[0].address)
    with Engine(config) as second:
        store(second, service, tokens)
        shared = engine.generate(tokens)
        assert (shared["cached"], same(shared, expected)) == (4 * B, True)
        assert second.reset()
        assert store(second, service, tokens)["cached"] == 0
        handed = second.prefill(tokens[: B - 1])
        assert engine.generate(tokens[: B - 1], params=handed)["cached"] == 0
        assert engine.generate(tokens)["cached"] == second.generate(tokens)["cached"] == 4 * B
    with Engine(config, {"PYTHONHASHSEED": "7"}) as restarted:
        output = restarted.generate(tokens)
        assert (output["cached"], same(output, expected)) == (4 * B, True)
    for step in (Daemon.kill, Daemon.start, Daemon.wait_ready):
        for daemon in service[0].daemons:
            step(daemon)
    with Engine(config) as restarted:
        output = restarted.generate(tokens)
        assert (output["cached"], same(output, expected)) == (4 * B, True)
        assert "disk_to_device" in service[1].client.state().routes


def test_preempted_requests_resume_with_their_kv(service, case):
    # Each prompt's three full blocks are stored many steps before the first preemption. Whether the
    # fourth is too depends on the step in which the request's lookup happened to end.
    cases = {str(n): case(4 * B - 16, new=2 * B) for n in range(3)}
    small = {"num_gpu_blocks_override": 14, "max_model_len": 6 * B}
    with Engine(connector_config(leader=service[0].address), **small) as engine:
        before = service[1].state().cache.hit_blocks
        for name, (tokens, _) in cases.items():
            engine.add(name, tokens, new=2 * B)
        wait_until(lambda: engine.status()["preempted"], 120)
        outputs = engine.finish()
        wait_idle(engine)
    assert all(same(outputs[name], expected) for name, (_, expected) in cases.items())
    assert service[1].state().cache.hit_blocks >= before + 3
    service[1].assert_drained()


def test_prefill_and_decode_on_two_engines(engine, service, case):
    cluster, group = service
    before = Counter(group.state().handoffs)
    far = Group(group.client, cluster.add_group(group="decode", host_size="256m"), "decode")

    with Engine(connector_config(leader=cluster.address, group="decode")) as decoder:
        for length in (*LENGTHS, 150):
            tokens, expected = case(length)
            output = decoder.generate(tokens, params=engine.prefill(tokens))
            assert (output["cached"], same(output, expected)) == (length - 1, True)
            wait_idle(decoder)
        (tokens, expected), other = case(), engine.prefill(prompt("another"))
        wanted_no_more = engine.prefill(tokens)
        decoder.add("is aborted", tokens, params=wanted_no_more)
        decoder.abort("is aborted")
        for params in (other, {"do_remote_prefill": True, "kvferry": 7, "retention": "much"}):
            assert same(decoder.generate(tokens, params=params), expected)
        wait_idle(decoder)
        wait_idle(engine)
        far.assert_drained()
    assert Counter(group.state().handoffs) - before == {"taken": len(LENGTHS), "declined": 3}
