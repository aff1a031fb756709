import contextlib
import os
import pty
import signal
import subprocess
from dataclasses import replace

import pytest
from rich.console import Console

from kvferry import ClusterState, Format, GroupState, PoolState, RouteTotals, WorkerState
from kvferry_bench.workloads.by_id import Workload
from kvferry_bench.workloads.ledger import BrokenPromise, Ledger
from kvferry_cli.status_view import render
from tests.support import KVFERRY, kvferry, restart


def state(transfers, slow_copy_seconds):
    facts = 0, "[red]host\x1b", 7, 4096, "", "", "avx2"
    fast = WorkerState(*facts, transfers, transfers / 1e3, 0, "buffered, sparse", "", "tcp")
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
    console.print(render("here:1", state(300, 9), state(100, 1), seconds=2))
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
    places = [text.index(answer) for answer in answers]
    assert places == sorted(places)


def test_watch_stays_live_in_a_terminal_through_a_restart_of_the_leader(fragile):
    cluster, _ = fragile
    screen, terminal = pty.openpty()
    command = [*KVFERRY, "status", "--watch", "--interval=0.1", f"--leader={cluster.address}"]

    def see(text):
        shown = b""
        while text not in shown:
            shown += os.read(screen, 4096)

    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as watch:
        try:
            see(b"2 of 2 ranks")
            cluster.leader.kill()
            see(b"is down")
            restart(cluster.leader)
            see(b"2 of 2 ranks")
        finally:
            watch.send_signal(signal.SIGINT)
            os.close(terminal)
            with contextlib.suppress(OSError):  # how a terminal says that its last user has gone
                see(b"nothing that it shows")
    os.close(screen)
    assert watch.returncode == 0


def test_load_runs_for_its_time_and_checks_bytes(fragile):
    result = kvferry("load", f"--leader={fragile[0].address}", "--duration=0.5", "--cache")
    assert (result.returncode, result.stderr) == (0, "")
    assert " ok" in result.stdout


def test_the_workload_notices_a_wrong_block(group):
    workload = Workload(Ledger(group.client, group.state()), seed=0)
    workload.run_round()
    pool, block = next(iter(workload._may_hold))
    group.fill(pool, [block])
    with pytest.raises(BrokenPromise, match="wrong bytes"):
        workload.check((pool, block))
