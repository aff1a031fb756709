"""What one real SGLang server does when kvferry fails, is cleared or meets other weights."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry import Client
from kvferry.daemon.settings import StartupError
from kvferry_bench.sglang_server import SglangServer
from kvferry_engine.local_cluster import LocalCluster
from tests.sglang.engines import (
    HIT,
    Output,
    new_prompt,
    overwrite_memory,
    serve,
    wait_for_hit,
    write_model,
)
from tests.sglang.faulty_storage import GOOD_PAGES
from tests.support import ROOT, Group, frozen, kvferry, restart, wait_until

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(600)]
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with LocalCluster(silence_limit=30) as cluster, Client(cluster.address) as client:
        disk = {"disk_dir": tmp_path_factory.mktemp("disk"), "disk_size": "256m"}
        yield cluster, Group(client, cluster.add_group(host_size="256m", **disk))


@pytest.fixture(scope="module")
def server(model, service):
    with serve(model, {"leader": service[0].address, "timeout": 2}, tp_size=2) as server:
        yield server


def stored(server):
    """Return a new prompt that kvferry has, and its cold output."""
    cold = Output(server, prompt := new_prompt())
    assert wait_for_hit(server, prompt).distance(cold) < ROUNDING
    overwrite_memory(server)
    server.flush_cache()
    return prompt, cold


@pytest.mark.parametrize("victim", ["leader", "worker"])
def test_a_frozen_daemon_costs_only_hits(server, service, victim):
    prompt, cold = stored(server)
    with frozen(service[0].leader if victim == "leader" else service[1].workers[0]):
        outputs = [Output(server, prompt) for _ in range(3)]
    assert [(each.hit, each.distance(cold)) for each in outputs] == [(0, 0)] * 3
    assert "serving without kvferry for now" in server.log
    assert wait_for_hit(server, prompt).distance(cold) < ROUNDING


@pytest.mark.parametrize("victim", ["leader", "worker"])
@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_daemon_that_fails_during_a_prefetch_changes_no_output(server, service, victim, fault):
    (prompt, cold), (cluster, group) = stored(server), service
    worker = group.workers[0]
    daemon = cluster.leader if victim == "leader" else worker
    group.assert_drained()
    with ThreadPoolExecutor() as threads:
        # The lookup succeeds, and the read then waits for the worker.
        worker.freeze()
        output = threads.submit(Output, server, prompt)
        wait_until(lambda: group.state().cache.leases or output.done())
        (daemon.kill if fault == "killed" else daemon.freeze)()
        if daemon is not worker:
            worker.thaw()
        assert output.result().distance(cold) < ROUNDING
    restart(daemon) if fault == "killed" else daemon.thaw()
    assert wait_for_hit(server, prompt).distance(cold) < ROUNDING


def test_tenants_share_nothing(server):
    prompt, _ = stored(server)
    assert [Output(server, prompt, cache_salt="tenant").hit for _ in range(2)] == [0, HIT]


def test_clearing_sglangs_storage_resets_the_cache(server, service):
    prompt, _ = stored(server)
    server.flush_cache()
    server.post("/hicache/storage-backend/clear", {})
    assert service[1].state().cache.tiers["host"].used == 0
    assert [Output(server, prompt).hit for _ in range(2)] == [0, HIT]


@pytest.mark.parametrize("ranks", ["tp_size", "pp_size"])
def test_ranks_that_have_hits_of_different_lengths_agree_on_the_shortest(model, tmp_path, ranks):
    with serve(model, {"host_size": "256m"}, file := tmp_path / "fault", **{ranks: 2}) as server:
        for fault in ("short write", "short read"):
            file.write_text(fault)
            cold = Output(server, prompt := new_prompt())
            overwrite_memory(server)
            output = Output(server, prompt)
            assert (output.hit, output.distance(cold) < ROUNDING) == (GOOD_PAGES * 64, True)


def test_two_models_of_one_shape_share_no_page_even_at_one_path(tmp_path):
    with LocalCluster() as cluster:
        cluster.add_group(host_size="256m")
        prompt, hits = new_prompt(), []
        for seed in (1, 2, 1):
            with serve(write_model(tmp_path, seed=seed), {"leader": cluster.address}) as server:
                hits.append(Output(server, prompt).hit)
                server.flush_cache()
        assert hits == [0, 0, HIT]


def test_an_engine_that_gets_new_weights_does_without_kvferry(tmp_path):
    with serve(write_model(tmp_path, seed=1), {"host_size": "256m"}) as server:
        prompt, _ = stored(server)
        server.post("/update_weights_from_disk", {"model_path": str(write_model(tmp_path, seed=2))})
        assert [Output(server, prompt).hit for _ in range(2)] == [0, 0]
        assert server.log.count("SGLang has new weights") == 1


def test_the_manuals_command_gives_a_hit_with_private_daemons_on_two_ranks(model):
    page = (ROOT / "docs/sglang.md").read_text()
    command = re.search(r"sglang.launch_server (.*?)```", page, re.S)[1].replace("\\\n", "")
    pairs = (part.strip().partition(" ") for part in command.split("--")[1:])
    flags = {name: shlex.split(value)[0] if value else True for name, _, value in pairs}
    del flags["model-path"]
    # These are what a CPU needs.
    flags |= {"hicache_io_backend": "direct", "hicache_ratio": 2, "max_total_tokens": 2048}
    with SglangServer(model, flags | {"tp_size": 2}) as server:
        stored(server)
        assert server.log.count("private workers get") == 1


def test_a_pool_that_cannot_be_attached_stops_the_start_and_names_the_cure(model, tmp_path):
    names = {"module_path": "kvferry_sglang", "class_name": "KvferryStorage"}
    file = tmp_path / "settings.json"
    file.write_text(json.dumps({"backend_name": "kvferry", "allocator": "shm"} | names))
    with pytest.raises(StartupError, match=r'"allocator": "shm".*inline JSON'):
        serve(model, {}, hicache_storage_backend_extra_config=f"@{file}").__enter__()


def test_the_benchmark_runs(model):
    run = kvferry("bench", "--sglang", model, "--quick", "--json")
    assert len(json.loads(run.stdout)["figures"]) == 3, run.stderr
