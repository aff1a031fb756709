"""The chart's examples serve a real model, changed only as a CPU requires."""

import pytest
import yaml

from tests.deploy.cpu_engines import find_engine, generate
from tests.kubernetes.conftest import CHART
from tests.support import wait_until

pytestmark = [pytest.mark.needs("load-image"), pytest.mark.timeout(1800)]


@pytest.mark.parametrize("placement", ["sidecar", "daemonset"])
@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_new_pod_hits_what_an_earlier_one_computed(release, name, placement, tmp_path):
    cpu, example = find_engine(name, tmp_path), CHART.parent / f"examples/{name}-{placement}.yaml"
    volumes = {f"folder-{n}": folder for n, folder in enumerate(cpu.folders)}
    engine = {
        "image": f"kvferry:{release.tag}",
        "args": yaml.safe_load(example.read_text())["engine"]["args"] + cpu.flags,
        "env": cpu.variables,
        "resources": {"limits": {"nvidia.com/gpu": 0}},
        "securityContext": {"runAsUser": 0},
        "volumes": [{"name": key, "hostPath": {"path": path}} for key, path in volumes.items()],
        "volumeMounts": [{"name": key, "mountPath": path} for key, path in volumes.items()],
    }
    workers = {"gpu": False, "hostSize": "256Mi", "diskSize": "256Mi"}
    release.kubectl("label", "nodes", "--all", "--overwrite", "nvidia.com/gpu.present=true")
    release.helm(example, {"engine": engine, "workers": workers, "leader": {"minReadySeconds": 0}})
    (first,) = release.pods("engine")
    service = f"kv-engine.{release.namespace}.svc:8000"
    text, cached = generate(name, service)
    assert cached == 0
    wait_until(lambda: "kvferry hit rate: 0.0%" in release.kubectl("logs", first, "-c", "engine"))

    release.kubectl("rollout", "restart", "deployment/kv-engine")
    release.kubectl("rollout", "status", "deployment/kv-engine", "--timeout=600s")
    wait_until(lambda: first not in release.pods("engine", terminating=True), 120)
    again, cached = generate(name, service)
    assert (again, cached >= 512) == (text, True)
