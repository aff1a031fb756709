"""The Compose files. The tests that start containers need a Docker engine."""

import json
import os
import re
import subprocess
import textwrap

import pytest
import yaml

import kvferry
from kvferry import Client
from tests.deploy.cpu_engines import PROMPT, find_engine, generate
from tests.support import ROOT, Group, free_port, http_get, wait_until

DEPLOY = ROOT / "deploy"
DAEMONS = ["leader", "default-0", "default-1", "second-0", "second-1"]


class Project:
    """Runs `docker compose` under a unique project name, and removes the project on exit."""

    def __init__(self, file, override=None, **variables):
        name = f"kvferry-test-{os.getpid()}-{file.replace('.', '-')}"
        self._command = ["docker", "compose", "--project-name", name, "--file", DEPLOY / file]
        self._command += ["--file", override] if override else []
        self._environment = os.environ | variables

    def __call__(self, *arguments):
        result = subprocess.run(
            [*self._command, *arguments], env=self._environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self("logs", "--tail=20"))
        self("--profile=*", "down", "--volumes", "--timeout=1")


def test_ports_are_published_on_loopback_and_long_lived_services_restart_and_have_health_checks():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [re.sub(r"\$\{\w+:-(.*?)}", r"\1", port) for port in ports] == [
        f"127.0.0.1:{port}:{port}" for port in (7420, 9090, 3000)
    ]
    for name in (*DAEMONS, "prometheus", "grafana"):
        assert services[name]["restart"] == "unless-stopped"
        assert services[name]["healthcheck"]["test"]
    for volume in services["grafana"]["volumes"][:2]:
        assert any((DEPLOY / volume.split(":")[0]).iterdir())


@pytest.mark.needs("docker")
def test_the_overlay_for_gpus_reaches_every_worker_and_the_image():
    files = "-f", DEPLOY / "compose.yaml", "-f", DEPLOY / "compose.gpu.yaml"
    result = subprocess.run(
        ["docker", "compose", *files, "config"], capture_output=True, check=True
    )
    services = yaml.safe_load(result.stdout)["services"]
    assert services["token"]["build"]["args"]["EXTRAS"] == "[cuda]"
    for worker in (services[name] for name in DAEMONS[1:]):
        assert {"KVFERRY_GPU": "0", "KVFERRY_RANKS": "2"}.items() <= worker["environment"].items()
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"


@pytest.mark.needs("docker")
@pytest.mark.timeout(1200)
def test_the_cluster_comes_up_and_survives_the_loss_of_a_container():
    if subprocess.run(["docker", "info"], capture_output=True).returncode:
        pytest.skip("no Docker engine is running")
    with Project("compose.yaml", LEADER_PORT=free_port(), PROMETHEUS_PORT=free_port()) as compose:
        compose("up", "--build", "--detach", *DAEMONS[1:])  # Workers start before the leader.
        compose("up", "--wait", *DAEMONS, "prometheus")
        shown = compose("run", "--rm", "demo")
        assert shown.count("byte for byte") == 2
        for words in ("transfer: 32 MiB", "prefilled True; taken True", "256 tokens loaded"):
            assert words in shown
        assert compose("exec", "-T", "leader", "id", "-u") != "0"
        assert "2 of 2 groups ready" in compose("exec", "-T", "leader", "kvferry", "status")
        compose("up", "--detach", "load")

        leader = compose("port", "leader", "7420")
        with Client(leader) as tokenless, pytest.raises(kvferry.Unauthenticated):
            tokenless.state()
        token = compose("exec", "-T", "leader", "cat", "/run/kvferry/token")
        with Client(leader, token=token) as client:
            check_recovery_from_lost_containers(compose, client)
            check_adding_a_machine(client, leader, token)

        def workers_under_load():
            query = "count(sum(rate(kvferry_worker_transfers_total[15s]))by(instance)>0)"
            _, body = http_get(
                compose("port", "prometheus", "9090"), f"/api/v1/query?query={query}"
            )
            return [result["value"][1] for result in json.loads(body)["data"]["result"]] == ["4"]

        wait_until(workers_under_load, 90)


@pytest.mark.needs("docker")
@pytest.mark.timeout(1800)
def test_vllm_hits_after_its_container_restarts(tmp_path):
    cpu = find_engine("vllm", tmp_path)
    engine = {"image": "kvferry:local", "pull_policy": "never", "user": "root"}
    engine |= {"environment": cpu.variables, "volumes": [f"{f}:{f}:ro" for f in cpu.folders]}
    (override := tmp_path / "cpu.yaml").write_text(
        "services:\n  workers:\n    deploy: !reset {}\n    ulimits: !reset {}\n"
        "  engine:\n    deploy: !reset {}\n    ulimits: !reset {}\n    build: !reset null\n"
        + textwrap.indent(yaml.safe_dump(engine), "    ")
    )
    variables = {"MODEL": cpu.variables["MODEL"], "VLLM_FLAGS": " ".join(cpu.flags), "EXTRAS": ""}
    variables |= dict.fromkeys(["HOST_SIZE", "DISK_SIZE"], "256MiB")
    variables |= {f"{name}_PORT": free_port() for name in ("LEADER", "PROMETHEUS", "ENGINE")}
    with Project("compose.vllm.yaml", override, **variables) as compose:
        compose("build", "token")
        compose("up", "--wait")
        address = compose("port", "engine", "8000")
        text, cached = generate("vllm", address)
        assert cached == 0
        explain = "exec", "-T", "leader", "kvferry", "cache", "explain", f"--tokens={PROMPT}"
        wait_until(lambda: re.search(r"would hit (\d+) of \1 blocks", compose(*explain)))

        compose("restart", "engine")
        compose("up", "--wait")
        again, cached = generate("vllm", address)
        assert (again, cached >= 512) == (text, True)
        prometheus = compose("port", "prometheus", "9090")
        for query in ("kvferry_cache_hit_blocks_total>0", "kvferry_worker_attached_pools>0"):
            page = f"/api/v1/query?query={query}"
            wait_until(
                lambda page=page: json.loads(http_get(prometheus, page)[1])["data"]["result"], 60
            )


def check_recovery_from_lost_containers(compose, client):
    group, other = Group(client, []), Group(client, [], "second")
    assert group.state().workers[0].copy_path != "numpy"
    kept = group.fill("disk", [0])
    group.fill("device", [0])
    compose("kill", "--signal=SIGSTOP", "default-1")
    future = group.copy("device", [0], "host", [0])
    compose("kill", "default-1")
    assert isinstance(future.exception(), kvferry.WorkerLost)
    assert other.fill("host", [0]) == other.read("host", [0])

    compose("start", "default-1")
    client.wait_ready(timeout=90)
    assert group.read("disk", [0]) == kept
    data = group.fill("device", [0])
    group.copy("device", [0], "host", [0]).result()
    assert group.read("host", [0]) == data

    # A process that ends by itself is brought back by the restart policy.
    epoch = client.state().epoch
    compose("exec", "--detach", "leader", "sh", "-c", "kill 1")
    wait_until(
        lambda: client.wait_ready(timeout=90) and current_epoch(client) not in (None, epoch), 90
    )
    client.wait_ready(timeout=90)
    assert group.read("host", [0]) == data


def current_epoch(client):
    try:
        return client.state().epoch
    except kvferry.LeaderLost:
        return None


def check_adding_a_machine(client, leader, token):
    variables = {"KVFERRY_LEADER": leader, "KVFERRY_TOKEN": token, "KVFERRY_GROUP": "third"}
    with Project(
        "compose.workers.yaml", KVFERRY_RANKS="1", METRICS_PORT=free_port(), **variables
    ) as compose:
        compose("up", "--wait")
        group = Group(client, [], "third")
        assert group.fill("host", [0]) == group.read("host", [0])
