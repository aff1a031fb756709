"""The dashboard and the alerts, against a real Prometheus where one is needed."""

import itertools
import json
import math
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from kvferry_bench.workloads.cache import CacheWorkload
from kvferry_bench.workloads.checker import Checker
from kvferry_bench.workloads.transfers import TransferWorkload
from tests.support import POOLS, ROOT, http_get, wait_until

DEPLOY = ROOT / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/kvferry.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
ALERTS = (DEPLOY / "prometheus/alerts.yml").read_text()
ALERT_TESTS = Path(__file__).with_name("alerts_test.yml")


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_dashboard_asks_the_operators_questions_in_order():
    rows = [panel["title"] for panel in DASHBOARD["panels"] if panel["type"] == "row"]
    assert rows == [
        "Is it up?",
        "How much is moving?",
        "How slow?",
        "What fails, and why?",
        "How full?",
        "Which rank lags?",
        "Does the cache help?",
        "What moves between groups?",
    ]


def test_panels_have_unique_ids_do_not_overlap_and_use_the_provisioned_source():
    provisioned = yaml.safe_load(
        (DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text()
    )
    for panel in PANELS:
        assert panel["datasource"]["uid"] == provisioned["datasources"][0]["uid"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert all(target["expr"] and target["legendFormat"] for target in panel["targets"])
    cells = [
        cell
        for at in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert (len(set(cells)), max(x for x, _ in cells)) == (len(cells), 23)
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])


def test_every_alert_has_a_test():
    tested = set(re.findall(r"alertname: (\w+)", ALERT_TESTS.read_text()))
    assert set(re.findall(r"alert: (\w+)", ALERTS)) == tested


def test_alerts_and_the_manual_name_the_metrics_that_exist(cluster, group):
    pages = "".join(http_get(d.metrics, "/metrics")[1] for d in (cluster.leader, group.workers[0]))
    real = {name for name in re.findall(r"# TYPE (\w+)", pages) if "process_" not in name}
    alerted = re.findall(r"\bkvferry_\w+", ALERTS)
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in alerted} <= real
    assert set(re.findall(r"`(kvferry_\w+)`", (ROOT / "docs/operating.md").read_text())) == real


@pytest.mark.needs("promtool")
def test_the_alerts_fire_when_they_should_and_only_then():
    assert "SUCCESS" in promtool("test", "rules", ALERT_TESTS)
    assert "SUCCESS" in promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


@pytest.mark.needs("promtool")
def test_promtool_finds_nothing_wrong_with_the_metrics(fragile):
    cluster, group = fragile
    CacheWorkload(Checker(group.client, group.state()), "salt").run_round()
    for daemon in (cluster.leader, group.workers[0]):
        assert promtool("check", "metrics", input=http_get(daemon.metrics, "/metrics")[1]) == ""


@pytest.fixture
def query(fragile, tmp_path):
    """Yield a function that queries a real Prometheus, which scrapes the test's cluster.

    Prometheus has the deployed configuration, with shorter intervals.
    """
    config = (DEPLOY / "prometheus/prometheus.yml").read_text().replace("5s", "1s")
    (tmp_path / "prometheus.yml").write_text(
        config.replace("leader:7421", fragile[0].leader.metrics)
    )
    (tmp_path / "alerts.yml").write_text(ALERTS)
    command = [
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        "--web.listen-address=127.0.0.1:0",
    ]
    log = tmp_path / "log"

    def run_query(expression):
        parameters = urlencode({"query": expression.replace("$__rate_interval", "20s")})
        status, body = http_get(address, f"/api/v1/query?{parameters}")
        results = json.loads(body)["data"]["result"] if status == 200 else []
        return [value for result in results if math.isfinite(value := float(result["value"][1]))]

    with log.open("w") as file, subprocess.Popen(command, stderr=file) as prometheus:
        try:
            address = wait_until(
                lambda: re.search(r"address=(127\.0\.0\.1:[1-9]\d*)", log.read_text())
            )[1]
            yield run_query
        finally:
            prometheus.kill()


@pytest.mark.needs("prometheus")
def test_every_panel_has_data_under_load_and_a_new_worker_shows_up(fragile, query):
    cluster, group = fragile
    checker = Checker(group.client, group.state())
    transfers, prompts = TransferWorkload(checker), CacheWorkload(checker, "salt")
    without_data = [target["expr"] for panel in PANELS for target in panel["targets"]]

    def all_have_data():
        transfers.run_round()
        prompts.run_round()
        group.copy("host", [0], "device", [0]).exception()
        without_data[:] = [expression for expression in without_data if not query(expression)]
        print(without_data)
        return not without_data

    wait_until(all_have_data, 60)
    cluster.add_group(group="new", **POOLS)
    wait_until(lambda: query('kvferry_worker_joined{group="new",rank="0"}') == [1], 60)
