"""Starts leaders and workers as child processes, which end with this process however it ends.

`Daemon` is the project's one launcher. The connectors' private daemons are built on it, and the
commands, benchmarks and tests use it through `LocalCluster`.
"""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import IO, Any, Self

# The exit status of a command that was given a bad setting, and has already printed which.
BAD_SETTING = 2
# With this address, a daemon listens on a free port that only this machine can reach.
ANY_LOCAL_PORT = "127.0.0.1:0"

_VARIABLE_PREFIX = "KVFERRY_"
_START_TIMEOUT_S = 600.0
_STOP_TIMEOUT_S = 15.0


class DaemonExited(Exception):
    """A daemon exited when it should have been running. `status` is as in `Popen.returncode`."""

    def __init__(self, name: str, status: int) -> None:
        how = f"with status {status}" if status >= 0 else f"on {signal.Signals(-status).name}"
        super().__init__(f"the {name} exited {how}")
        self.status = status


class Daemon:
    """Owns one `kvferry leader` or `kvferry worker` process, and can start it again.

    `address` and `metrics` are the addresses that it listens on, once `wait_ready` has returned.
    Changes to `settings` take effect at the next `start`.
    """

    def __init__(
        self,
        command: str,
        settings: Mapping[str, Any],
        stderr: IO[Any] | None = None,
        *,
        environment: Mapping[str, str] = os.environ,
        start: bool = True,
    ) -> None:
        """Start the process, unless `start` is false. `settings` are the command's flags.

        They are spelled with underscores. The process inherits `environment` without its KVFERRY_*
        variables, so that only `settings` configure it.
        """
        self.command = command
        self.settings = dict(settings)
        self.address = self.metrics = ""
        self._stderr = stderr
        self._environment = environment
        if start:
            self.start()

    @property
    def pid(self) -> int:
        return self.process.pid

    def start(self) -> None:
        """Start a new process, without waiting for it. Any earlier one must have exited."""
        arguments = [sys.executable, "-P", "-m", "kvferry_cli", self.command, "--supervised"]
        environment = {
            name: value
            for name, value in self._environment.items()
            if not name.startswith(_VARIABLE_PREFIX)
        }
        for name, value in self.settings.items():
            if value is None or value is False:
                continue
            if name == "token":
                # The token has no flag, because anyone on the machine can read a command line.
                environment[f"{_VARIABLE_PREFIX}TOKEN"] = value
            else:
                flag = "--" + name.replace("_", "-")
                arguments.append(flag if value is True else f"{flag}={value}")
        self.process = subprocess.Popen(
            arguments,
            # This pipe closes however the parent dies, and --supervised then stops the daemon.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=environment,
            # A terminal's Ctrl-C must reach only the parent, which stops workers before leaders.
            start_new_session=True,
        )

    def wait_ready(self, timeout_s: float | None = _START_TIMEOUT_S) -> Self:
        """Wait for the daemon to announce its addresses. Raise DaemonExited if it exits first."""
        assert self.process.stdout is not None
        output = select.poll()
        output.register(self.process.stdout, select.POLLIN)
        if not output.poll(None if timeout_s is None else timeout_s * 1000):
            raise TimeoutError(f"the {self.command} was not ready within {timeout_s} s")
        line = self.process.stdout.readline()
        if not line:
            raise DaemonExited(self.command, self.process.wait())
        announcement = json.loads(line)
        self.address, self.metrics = announcement["address"], announcement["metrics"]
        return self

    def freeze(self) -> None:
        """Stop the process with SIGSTOP, and wait until all of its threads have stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        """Let a frozen process continue."""
        self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        """Kill the process, and wait until it is gone."""
        self.process.kill()
        self.wait()

    def terminate(self) -> None:
        """Ask the process to drain and exit, even if it is frozen. Do not wait for it."""
        self.process.terminate()
        self.thaw()

    def wait(self) -> int:
        """Wait for a shutdown and return the exit status. Kill a process that drains too long."""
        try:
            self.process.wait(self.settings.get("drain_timeout", 0) + _STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
        return self.wait_for_exit()

    def wait_for_exit(self) -> int:
        """Wait without limit for the process to exit, close its pipes, and return its status."""
        with self.process:
            return self.process.wait()


class LocalCluster:
    """Owns a leader and its workers on this machine, and stops them when it is closed."""

    def __init__(
        self, address: str | None = None, *, stderr: IO[Any] | None = None, **leader_settings: Any
    ) -> None:
        """Start a leader and wait for it, unless `address` names one that is already running."""
        self.workers: list[Daemon] = []
        self.leader: Daemon | None = None
        self._stderr = stderr
        if address is None:
            settings = {"listen": ANY_LOCAL_PORT, "metrics": ANY_LOCAL_PORT} | leader_settings
            self.leader = Daemon("leader", settings, stderr)
            try:
                address = self.leader.wait_ready().address
            except BaseException:
                self.close()
                raise
            self.leader.settings["listen"] = address  # A restart keeps the same port.
        self.address = address

    @property
    def daemons(self) -> list[Daemon]:
        """The leader, if this cluster started it, followed by the workers."""
        return [self.leader, *self.workers] if self.leader else self.workers

    def add_worker(self, **settings: Any) -> Daemon:
        """Start a worker, without waiting for it."""
        worker = Daemon("worker", {"leader": self.address} | settings, self._stderr)
        self.workers.append(worker)
        return worker

    def add_group(self, ranks: int = 1, **settings: Any) -> list[Daemon]:
        """Start a worker for each rank of a group, and wait until all of them are ready."""
        workers = [self.add_worker(rank=rank, ranks=ranks, **settings) for rank in range(ranks)]
        return [worker.wait_ready() for worker in workers]

    def close(self) -> None:
        """Stop the workers and then the leader, so that the workers can report while they drain."""
        for daemons in (self.workers, [self.leader] if self.leader else []):
            for daemon in daemons:
                daemon.terminate()
            for daemon in daemons:
                daemon.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
