"""Installs the chart on the cluster of `kubectl`, which must be a throw-away one of one node.

The tests run on that node. They reach pods by address, and freeze processes with signals. A command
`load-image` must copy an image from Docker into the cluster.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support import ROOT, http_get, wait_until

CHART = ROOT / "deploy/helm/kvferry"
_namespaces = itertools.count()


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def image():
    """The tag of kvferry's image in the cluster. IMAGE_TAG names one that is there already."""
    if tag := os.environ.get("IMAGE_TAG"):
        return tag
    base = f"PYTHON_IMAGE={os.environ.get('PYTHON_IMAGE', 'python:3.11-slim')}"
    file = ROOT / "deploy/Dockerfile"
    run("docker", "build", "--file", file, "--build-arg", base, "--tag", "kvferry:test", ROOT)
    run("load-image", "kvferry:test")
    return "test"


class Release:
    """The release `kv`, in a namespace of its own."""

    def __init__(self, tag, folder):
        self.namespace, self.tag = f"test-{os.getpid()}-{next(_namespaces)}", tag
        self._folder, self._reports = folder, folder / "reports"
        self._reports.mkdir()
        self._reports.chmod(0o777)
        run("kubectl", "create", "namespace", self.namespace)

    def kubectl(self, *arguments):
        return run("kubectl", "--namespace", self.namespace, *arguments)

    def helm(self, *values):
        """Install or upgrade, with these files or dictionaries of values, and wait for it."""
        flags = ["--set", "image.repository=kvferry", "--set", f"image.tag={self.tag}"]
        for number, each in enumerate(values):
            if not isinstance(each, Path):
                (each_file := self._folder / f"{number}.json").write_text(json.dumps(each))
            flags += ["--values", each if isinstance(each, Path) else each_file]
        run("helm", "upgrade", "--install", "kv", CHART, "-n", self.namespace, "--wait", *flags)

    def stand_in_values(self, placement):
        """Return the values for a small cluster with one stand-in engine, which is not root."""
        program = Path(__file__).with_name("stand_in_engine.py").read_text()
        pools = {"hostSize": "64Mi", "diskSize": "128Mi"}
        return {
            "leader": {"minReadySeconds": 5, "resources": {"requests": {"cpu": "10m"}}},
            "workers": {"placement": placement, "resources": {"requests": {"cpu": "10m"}}, **pools},
            "engine": {
                "image": f"kvferry:{self.tag}",
                "command": ["python", "-c", program, "{$(CONNECTOR_SETTINGS)}"],
                "securityContext": {"runAsUser": 2000, "runAsGroup": 2000},
                "volumes": [{"name": "report", "hostPath": {"path": str(self._reports)}}],
                "volumeMounts": [{"name": "report", "mountPath": "/report"}],
            },
        }

    def pods(self, component, terminating=False):
        """Return the pods by name, with or without those that are being deleted."""
        selector = f"--selector=app.kubernetes.io/component={component}"
        pods = json.loads(self.kubectl("get", "pods", selector, "--output=json"))["items"]
        return {
            pod["metadata"]["name"]: pod
            for pod in pods
            if terminating or "deletionTimestamp" not in pod["metadata"]
        }

    def wait_for_engines(self, count):
        """Wait until there are exactly so many, and all have opened the cache. Return them."""
        self.kubectl("rollout", "status", "deployment/kv-engine", "--timeout=300s")
        wait_until(lambda: len(self.pods("engine", terminating=True)) == count, 120)
        engines = list(self.pods("engine").values())
        wait_until(lambda: all(ask(engine, 0) is not None for engine in engines), 60)
        return engines

    def status(self):
        return json.loads(
            self.kubectl("exec", "deployment/kv-leader", "--", "kvferry", "status", "--json")
        )

    def reports(self):
        """Count what the stand-in engines have reported, those that are gone among them."""
        return Counter(
            line for file in self._reports.iterdir() for line in file.read_text().splitlines()
        )

    def close(self):
        print(self.kubectl("get", "pods,events"))
        for pod in self.kubectl("get", "pods", "--output=name").split():
            command = "kubectl", "-n", self.namespace, "logs", pod, "--all-containers", "--tail=40"
            print(pod, subprocess.run(command, capture_output=True, text=True).stdout)
        self.kubectl("delete", "deployments,daemonsets", "--all", "--cascade=orphan")
        self.kubectl("delete", "replicasets", "--all", "--cascade=orphan")
        self.kubectl("delete", "pods", "--all", "--grace-period=1")
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")


@pytest.fixture
def release(image, tmp_path):
    with contextlib.closing(Release(image, tmp_path)) as release:
        yield release
    assert set(release.reports()) <= {"hit"}


def ask(engine, prompt):
    return json.loads(http_get(f"{engine['status']['podIP']}:8000", f"/ask/{prompt}")[1])


def pid_of(pod):
    """Return the node's id of the process in a pod's first container."""
    container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
    for process in sorted(Path("/proc").glob("[0-9]*"), key=lambda path: int(path.name)):
        with contextlib.suppress(OSError):
            own_ids = (process / "status").read_text().partition("NSpid:")[2].split("\n")[0]
            if container in (process / "cgroup").read_text() and own_ids.split()[-1] == "1":
                return int(process.name)
    raise AssertionError("the pod has no process")


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
