"""The manual says what the product does."""

import re
import shlex
import subprocess

import pytest

from kvferry import KvferryError
from kvferry.validation import limits
from kvferry_sglang.settings import Settings as SglangSettings
from kvferry_vllm.settings import Settings as VllmSettings
from tests.support import ROOT, documented_cluster

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/cache.md", "docs/groups.md"])
def test_the_python_examples_run(page):
    text = (ROOT / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.S)
    assert examples
    with documented_cluster(text) as address:
        exec("\n".join(examples).replace("127.0.0.1:7420", address), {})


@pytest.mark.needs("grpcurl")
def test_the_grpcurl_lines_give_the_answers_shown():
    text = (ROOT / "docs/grpc.md").read_text()
    steps = re.findall(r"```console\n\$ (.*?)\n(.*?)```", text, re.S)
    assert len(steps) == 8
    with documented_cluster(text) as address:
        for command, shown in steps:
            arguments = shlex.split(command.replace("127.0.0.1:7420", address))
            result = subprocess.run(arguments, capture_output=True, text=True)
            for line in shown.splitlines():
                assert line.strip() in result.stdout + result.stderr


def test_every_limit_and_reason_is_stated():
    text = (ROOT / "docs/concepts.md").read_text()
    for limit in vars(limits).values():
        if isinstance(limit, limits.Limit):
            assert f"| `{limit.name}` | {limit.maximum:,} |" in text
    for error in KvferryError.__subclasses__():
        assert re.search(f"`{error.reason}`.*\\| {error.code} \\|", text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    folders = ["common", "leader", "worker", "connectors", "cli", "proto", "tests"]
    files = [str(path) for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|proto|c|cpp))`", page.read_text())
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.parametrize(("page", "settings"), [("vllm", VllmSettings), ("sglang", SglangSettings)])
def test_every_setting_of_a_connector_is_stated(page, settings):
    table = (ROOT / f"docs/{page}.md").read_text().partition("## Settings")[2]
    assert [name for name in settings.model_fields if f"`{name}`" not in table] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_troubleshooting_names_only_metrics_that_exist():
    """Another test checks the metrics of the operating page against real daemons."""

    def metrics_of(page):
        return set(re.findall(r"`(kvferry_\w+)", (ROOT / "docs" / page).read_text()))

    assert metrics_of("troubleshooting.md") <= metrics_of("operating.md")


def test_every_alert_is_stated():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    stated = re.findall(r"^\| `(Kvferry\w+)`", (ROOT / "docs/operating.md").read_text(), re.M)
    assert sorted(stated) == sorted(alerts)
