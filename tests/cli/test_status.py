"""`kvferry status`: its view of the cluster, and --watch."""

import contextlib
import os
import pty
import signal
import subprocess
from dataclasses import replace

import pytest
from rich.console import Console

from kvferry import ClusterState, Format, GroupState, PoolState, RouteTotals, WorkerState
from kvferry_cli.status_view import render
from tests.support import KVFERRY, kvferry, restart


def sample_state(transfers, slow_copy_seconds):
    first_fields = 0, "[red]host\x1b", 7, 4096, "", "", "avx2"
    fast = WorkerState(*first_fields, transfers, transfers / 1e3, 0, "buffered, sparse", "", "tcp")
    workers = {0: fast, 1: replace(fast, rank=1, copy_seconds=slow_copy_seconds)}
    pools = {"host": PoolState("host", "host", False, 200, 50, "page-locked")}
    routes = {
        "device_to_host": RouteTotals({"ok": transfers}, transfers << 20, {2500: transfers}),
        "none": RouteTotals({"ok": 0, "block_empty": 3}, 0, {}),
    }
    return ClusterState(
        1,
        {
            "a": GroupState(
                "a", False, 3, Format(), workers, pools, 0, 0, 0, 2, {"expired": 1}, None
            )
        },
        routes,
    )


def test_the_view_answers_the_operators_questions_in_order():
    console = Console(width=200, record=True)
    console.print(render("here:1", sample_state(300, 9), sample_state(100, 1), elapsed_s=2))
    text = " ".join(console.export_text().split())
    answers = [
        "leader here:1 is up",
        "device to host 100 100 MiB 2.5 ms 2.5 ms",
        "3 block_empty",
        "host host page-locked 200 50 (25%)",
        "handoffs: 2 on offer, 1 expired",
        r"0 7 on [red]host\x1b 4 KiB avx2 buffered, sparse - 1 ms",
        "sparse - 40 ms 2 missing",
    ]
    positions = [text.index(answer) for answer in answers]
    assert positions == sorted(positions)


def test_lines_are_not_wrapped_in_a_pipe(fragile, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    first_line = kvferry("status", "--leader", fragile[0].address).stdout.splitlines()[0]
    assert first_line.endswith("1 of 1 groups ready")


@pytest.mark.slow
def test_watch_stays_live_in_a_terminal_through_a_restart_of_the_leader(fragile):
    cluster, _ = fragile
    screen, terminal = pty.openpty()
    command = [*KVFERRY, "status", "--watch", "--interval=0.1", f"--leader={cluster.address}"]

    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(screen, 4096)

    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as watch:
        try:
            read_until(b"2 of 2 ranks")
            cluster.leader.kill()
            read_until(b"is down")
            restart(cluster.leader)
            read_until(b"2 of 2 ranks")
        finally:
            watch.send_signal(signal.SIGINT)
            os.close(terminal)
            with contextlib.suppress(OSError):  # A pty raises this once its last writer exits.
                read_until(b"text that never appears")
    os.close(screen)
    assert watch.returncode == 0
