import json
import logging
import select
import subprocess
import sys
from functools import partial

import pytest

from kvferry import Client
from kvferry.daemon.logs import JsonFormatter, PlainFormatter
from kvferry_engine.local_cluster import LocalCluster
from tests.support import POOLS, Group, metric, wait_until

RECORD = logging.makeLogRecord(
    {"name": "kvferry", "levelname": "INFO", "msg": "got %s", "args": ("a\nb\x1b[2J",), "rank": 3}
)


def test_a_terminal_gets_one_plain_line_whatever_a_caller_sent():
    assert PlainFormatter().format(RECORD).endswith(r" info    kvferry: got a\nb\x1b[2J rank=3")


def test_anything_else_gets_one_line_of_json():
    (line,) = JsonFormatter().format(RECORD).splitlines()
    assert json.loads(line).items() >= {"message": "got a\nb\x1b[2J", "rank": 3}.items()


FLOOD = """
import logging, os, sys, threading, warnings
from kvferry.daemon.logs import configure_logging
configure_logging("info")
log = logging.getLogger("kvferry")
for index in range(3000):
    log.info("%s", "x" * 1000)
warnings.warn("a warning")
(thread := threading.Thread(target=lambda: 1 / 0)).start()
thread.join()
logging.getLogger("asyncio").error("from the loop")
print("flooded", flush=True)
"""


def flood(ending):
    """Starts a process that has logged far more than its unread standard error holds."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", FLOOD + ending], text=True, **pipes)
    if not select.select([process.stdout], [], [], 30)[0]:
        process.kill()
    assert process.stdout.readline() == "flooded\n"
    return process


@pytest.mark.parametrize(
    "ending", ["log.critical('the end'); os._exit(3)", "log.error('the end'); sys.exit(3)"]
)
def test_every_line_arrives_or_is_counted_and_the_last_ones_arrive(ending):
    with flood(ending) as process:
        lines = [json.loads(line) for line in process.stderr]
    gaps = [line["dropped_lines"] for line in lines if "dropped_lines" in line]
    assert (process.returncode, len(lines) - len(gaps) + sum(gaps)) == (3, 3004)
    assert gaps
    warning, thread, loop, end = lines[-4:]
    assert "a warning" in warning["message"]
    assert "ZeroDivisionError" in thread["traceback"]
    assert (loop["message"], end["message"]) == ("from the loop", "the end")


@pytest.mark.slow
def test_neither_native_code_nor_the_exit_waits_for_a_full_pipe():
    native = "import ctypes; ctypes.CDLL(None).write(2, bytes(1 << 20), 1 << 20)\n"
    with flood(native + "raise ValueError") as process:
        assert process.wait(30) == 1


def test_a_daemon_outlives_the_reader_of_its_log_and_counts_the_lines_that_it_loses():
    with (
        LocalCluster(stderr=subprocess.PIPE, log_level="debug") as cluster,
        Client(cluster.address) as client,
    ):
        group = Group(client, cluster.add_group(log_level="debug", **POOLS))
        for daemon in cluster.daemons:
            assert metric(daemon, "kvferry_log_lines_dropped_total") == 0
            daemon.process.stderr.close()
        assert group.fill("host", [0]) == group.read("host", [0])
        for daemon in cluster.daemons:
            wait_until(partial(metric, daemon, "kvferry_log_lines_dropped_total"))
    assert [daemon.process.returncode for daemon in cluster.daemons] == [0, 0]


@pytest.mark.slow
def test_transfers_go_on_while_nobody_reads_the_daemons_logs():
    with (
        LocalCluster(stderr=subprocess.PIPE, log_level="debug") as cluster,
        Client(cluster.address) as client,
    ):
        group = Group(client, cluster.add_group(log_level="debug", **POOLS))
        group.fill("host", [0])
        for future in [group.copy("host", [0], "device", [0]) for _ in range(2000)]:
            future.result()
    assert [daemon.process.returncode for daemon in cluster.daemons] == [0, 0]
