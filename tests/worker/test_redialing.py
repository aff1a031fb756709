"""What a worker does while it has no leader."""

import contextlib
import socket
import subprocess
import sys

from kvferry_engine.local_cluster import Daemon

# A real worker, which prints the name of each of two methods whenever it is called.
PROGRAM = """
import sys
from kvferry_worker.control.leader_connection import LeaderConnection
from kvferry_worker.memory.pools import Pool
from kvferry_worker.server import run_worker
from kvferry_worker.settings import WorkerSettings

def announce(owner, name):
    method = getattr(owner, name)
    setattr(owner, name, lambda self: print(name, flush=True) or method(self))

announce(LeaderConnection, "_run_stream")
announce(Pool, "label_pages")
run_worker(WorkerSettings(leader=sys.argv[1], block_bytes=64, host_size=6400))
"""


def test_labels_are_encoded_only_once_a_leader_answers():
    with contextlib.ExitStack() as stack, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        command = [sys.executable, "-c", PROGRAM, address]
        worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(worker.kill)
        assert [worker.stdout.readline() for _ in range(3)] == ["_run_stream\n"] * 3
        refusing.close()
        stack.callback(Daemon("leader", {"listen": address}).kill)
        assert "label_pages\n" in worker.stdout
