"""Engines' pods get hits in both placements, through replacements, scaling and upgrades."""

import pytest
import trustme

from tests.kubernetes.conftest import ask
from tests.support import wait_until

pytestmark = [pytest.mark.needs("load-image"), pytest.mark.timeout(1200)]


def test_the_default_values_give_a_leader_and_a_standby_under_the_strictest_policy(release):
    policy = "pod-security.kubernetes.io/enforce=restricted"
    release.kubectl("label", "namespace", release.namespace, policy)
    release.helm()
    assert len(release.pods("leader")) == 2
    assert release.status()["term"]

    alone = {"leader": {"replicas": 1, "election": False}}
    with pytest.raises(AssertionError, match=r"to change leader\.election, first run"):
        release.helm(alone)
    release.kubectl("delete", "deployment", "kv-leader", "--cascade=foreground")
    release.helm(alone)
    assert release.status()["term"] == 0


@pytest.mark.parametrize("placement", ["sidecar", "daemonset"])
def test_an_engine_hits_and_so_does_the_pod_that_replaces_it(release, placement):
    release.helm(release.stand_in_values(placement))
    (first,) = release.wait_for_engines(1)
    assert (ask(first, 1), ask(first, 1)) == ({}, {"host": 8})

    release.kubectl("delete", "pod", first["metadata"]["name"])
    (second,) = release.wait_for_engines(1)
    # A sidecar has drained its blocks to the new pod's disk.
    assert ask(second, 1) == {"disk" if placement == "sidecar" else "host": 8}
    if placement == "daemonset":
        release.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=workers")
        assert wait_until(lambda: ask(second, 1), 120) == {"disk": 8}


def test_replicas_share_hits_and_stay_right_through_scaling_and_an_upgrade(release):
    values = release.stand_in_values("sidecar")
    release.helm(values, {"engine": {"env": {"BUSY": "1"}}})
    (first,) = release.wait_for_engines(1)
    assert ask(first, 1) == {}

    release.kubectl("scale", "deployment/kv-engine", "--replicas=3")
    engines = release.wait_for_engines(3)
    assert sorted(str(ask(engine, 1)) for engine in engines) == [
        str({"host": 8}),
        *[str({"peer": 8})] * 2,
    ]

    old_pods = {*release.pods("leader"), *release.pods("engine")}
    changes = {"settings": {"log_level": "INFO"}}
    release.helm(values, {"engine": {"env": {"BUSY": "1"}}, "leader": changes, "workers": changes})
    engines = release.wait_for_engines(3)
    assert old_pods.isdisjoint({*release.pods("leader"), *release.pods("engine")})
    for number, engine in enumerate(engines, 2):
        wait_until(lambda engine=engine, number=number: ask(engine, number))

    release.kubectl("scale", "deployment/kv-engine", "--replicas=1")
    (last,) = release.wait_for_engines(1)
    assert [sum(ask(last, number).values()) for number in (2, 3, 4)] == [8, 8, 8]
    gone = [group for group in release.status()["groups"].values() if not group["workers"]]
    assert len(gone) >= 2
    assert all(group["drain"] for group in gone), "a pod left undrained, which fires an alert"
    assert release.reports()["hit"] > 100, "there was no load"


def test_engines_and_workers_use_tls(release, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert(f"kv-leader.{release.namespace}.svc")
    files = {"ca.crt": authority.cert_pem, "tls.key": certificate.private_key_pem}
    files["tls.crt"] = certificate.cert_chain_pems[0]
    for name, content in files.items():
        content.write_to_path(tmp_path / name)
    from_files = (f"--from-file={tmp_path / name}" for name in files)
    release.kubectl("create", "secret", "generic", "tls", *from_files)
    tls = {"tls": {"leaderSecret": "tls", "workerSecret": "tls"}, "engine": {"replicas": 2}}
    release.helm(release.stand_in_values("sidecar"), tls)
    first, second = release.wait_for_engines(2)
    assert (ask(first, 1), ask(second, 1)) == ({}, {"peer": 8})
    assert len(release.status()["groups"]) == 2
    without_tls = "env -u KVFERRY_TLS_CA -u KVFERRY_TLS_CERT -u KVFERRY_TLS_KEY kvferry status"
    with pytest.raises(AssertionError, match="LEADER_LOST"):
        release.kubectl("exec", "deployment/kv-leader", "--", *without_tls.split())
