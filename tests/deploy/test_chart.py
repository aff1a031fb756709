"""What the Helm chart renders. tests/kubernetes installs it on a real cluster."""

import json
import subprocess

import pytest
import yaml

from kvferry import __version__
from kvferry_cli.commands import find_command
from kvferry_cli.sources import load_settings
from kvferry_sglang.settings import Settings as SglangSettings
from kvferry_vllm.settings import Settings as VllmSettings
from tests.support import ROOT

CHART = ROOT / "deploy/helm/kvferry"
EXAMPLES = sorted(CHART.parent.glob("examples/*.yaml"))
needs_helm = pytest.mark.needs("helm")


def helm(*arguments):
    return subprocess.run(["helm", *map(str, arguments)], capture_output=True, text=True)


def render(*flags):
    """Return the objects, by kind and name."""
    result = helm("template", "kv", CHART, *flags)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def containers(objects):
    pods = (
        each["spec"]["template"]["spec"]
        for each in objects.values()
        if "template" in each.get("spec", {})
    )
    return {c["name"]: c for pod in pods for c in pod["containers"] + pod.get("initContainers", [])}


def variables(container):
    return {each["name"]: each.get("value", "a-name") for each in container["env"]}


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@needs_helm
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_lint_and_gives_settings_that_the_programs_accept(example, monkeypatch):
    assert helm("lint", "--strict", CHART, "--values", example).returncode == 0
    found = containers(render("--values", example, "--set=tls.leaderSecret=a,tls.workerSecret=b"))
    loaded = {}
    for container in (found["leader"], found["workers"]):
        assert container["securityContext"]["runAsNonRoot"]
        with monkeypatch.context() as patch:
            for name, value in variables(container).items():
                patch.setenv(name, value)
            (command,) = container["args"]
            loaded[command] = load_settings(command, find_command(command), {}, None)
    requested = found["workers"]["resources"]["requests"]["memory"]
    assert int(requested.removesuffix("Mi")) << 20 > loaded["up"].host_size == 32 << 30
    assert loaded["leader"].election == "kubernetes"

    members = variables(found["engine"])["CONNECTOR_SETTINGS"].replace("$(KVFERRY_GROUP)", "a-name")
    config = json.loads(found["engine"]["args"][-1].replace("$(CONNECTOR_SETTINGS)", members))
    if example.name.startswith("vllm"):
        connector = VllmSettings.read(config["kv_connector_extra_config"])
    else:
        del config["hicache_storage_pass_prefix_keys"]  # SGLang takes this one for itself.
        connector = SglangSettings.read(config)
    assert (connector.leader, connector.group) == (loaded["up"].leader, loaded["up"].group)
    assert connector.tls_ca == loaded["up"].tls_ca is not None


@needs_helm
def test_the_leaders_may_touch_one_lease_and_one_that_is_not_elected_nothing():
    assert helm("lint", "--strict", CHART).returncode == 0
    (rule,) = render()["Role", "kv-leader"]["rules"]
    assert (rule["resourceNames"], rule["verbs"]) == (["kv-leader"], ["get", "update"])
    assert "must be 1" in helm("template", "kv", CHART, "--set=leader.election=false").stderr
    alone = render("--set=leader.replicas=1,leader.election=false")
    assert ("Role", "kv-leader") not in alone
    assert "KVFERRY_ELECTION" not in variables(containers(alone)["leader"])
    assert alone["Deployment", "kv-leader"]["spec"]["strategy"] == {"type": "Recreate"}


@needs_helm
def test_monitoring_follows_the_prometheus_operator_and_carries_our_files():
    assert not {"PodMonitor", "PrometheusRule"} & {kind for kind, _ in render()}
    kinds = (
        f"--api-versions=monitoring.coreos.com/v1/{k}" for k in ("PodMonitor", "PrometheusRule")
    )
    objects = render(
        *kinds, "--values", EXAMPLES[-1], "--set=workers.ranks=2,monitoring.labels.a=b"
    )
    alerts = objects["PrometheusRule", "kv-alerts"]
    assert alerts["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert alerts["metadata"]["labels"]["a"] == "b"
    assert json.loads(objects["ConfigMap", "kv-dashboard"]["data"]["kvferry.json"])["panels"]
    ports = {port["name"] for each in containers(objects).values() for port in each["ports"]}
    scraped = {
        each["port"] for each in objects["PodMonitor", "kv-metrics"]["spec"]["podMetricsEndpoints"]
    }
    assert scraped == {"metrics", "metrics-0", "metrics-1"} <= ports


@needs_helm
def test_large_numbers_reach_the_daemons_whole(tmp_path):
    (file := tmp_path / "values.yaml").write_text("leader: {settings: {silence_limit: 20000000}}")
    assert (
        variables(containers(render("--values", file))["leader"])["KVFERRY_SILENCE_LIMIT"]
        == "20000000"
    )


@needs_helm
@pytest.mark.parametrize(
    "wrong",
    ["workers.hostSize=4GB", "workers.placement=node", "leader.replica=2", "workers.ranks=0"],
)
def test_the_schema_refuses_a_wrong_value_by_name(wrong):
    result = helm("template", "kv", CHART, "--set", wrong)
    assert result.returncode
    assert wrong.partition("=")[0].partition(".")[2] in result.stderr
