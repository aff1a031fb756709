"""Daemons as child processes. They end with this process, however it ends."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import IO, Any, Self

from kvferry_cli.options import PREFIX, SECRETS, flag

BAD_SETTING = 2
_START_TIMEOUT_S = 600.0
_STOP_TIMEOUT_S = 15.0


class DaemonExited(Exception):
    def __init__(self, name: str, status: int) -> None:
        how = f"with status {status}" if status >= 0 else f"on {signal.Signals(-status).name}"
        super().__init__(f"the {name} exited {how}")
        self.status = status


class Daemon:
    """`address` and `metrics` are known once `wait_ready` has returned."""

    def __init__(
        self, command: str, settings: Mapping[str, Any], stderr: IO[Any] | None = None
    ) -> None:
        self.command = command
        self.settings = dict(settings)
        self.address = self.metrics = ""
        self._stderr = stderr
        self.start()

    @property
    def pid(self) -> int:
        return self.process.pid

    def start(self) -> None:
        arguments = [sys.executable, "-P", "-m", "kvferry_cli", self.command, "--supervised"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith(PREFIX)}
        for key, value in self.settings.items():
            if value is None or value is False:
                continue
            if key in SECRETS:
                environment[PREFIX + key.upper()] = value
            else:
                arguments.append(flag(key) if value is True else f"{flag(key)}={value}")
        self.process = subprocess.Popen(
            arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=environment,
            start_new_session=True,  # a terminal's Ctrl-C is for the parent, which has an order
        )

    def wait_ready(self, timeout_s: float | None = _START_TIMEOUT_S) -> Self:
        assert self.process.stdout is not None
        output = select.poll()
        output.register(self.process.stdout, select.POLLIN)
        if not output.poll(timeout_s and timeout_s * 1000):
            raise TimeoutError(f"the {self.command} was not ready within {timeout_s} s")
        if not (line := self.process.stdout.readline()):
            raise DaemonExited(self.command, self.process.wait())
        announced = json.loads(line)
        self.address, self.metrics = announced["address"], announced["metrics"]
        return self

    def freeze(self) -> None:
        """Returns once every thread has stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.process.kill()
        self.wait()

    def terminate(self) -> None:
        self.process.terminate()
        self.thaw()

    def wait(self) -> int:
        """Wait for it to exit, and kill it if it takes longer than draining can."""
        try:
            self.process.wait(self.settings.get("drain_timeout", 0) + _STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
        with self.process:  # closes its pipes
            return self.process.wait()


class LocalCluster:
    """A leader, unless one's address is given, and groups of workers."""

    def __init__(
        self, address: str | None = None, *, stderr: IO[Any] | None = None, **leader: Any
    ) -> None:
        self.workers: list[Daemon] = []
        self.leader: Daemon | None = None
        self._stderr = stderr
        if address is None:
            settings = {"listen": "127.0.0.1:0", "metrics": "127.0.0.1:0"} | leader
            self.leader = Daemon("leader", settings, stderr)
            try:
                address = self.leader.wait_ready().address
            except BaseException:
                self.close()
                raise
            self.leader.settings["listen"] = address  # so that it restarts where it was
        self.address = address

    @property
    def daemons(self) -> list[Daemon]:
        return [self.leader, *self.workers] if self.leader else self.workers

    def add_worker(self, **settings: Any) -> Daemon:
        """Start a worker, without waiting for it."""
        self.workers.append(Daemon("worker", {"leader": self.address} | settings, self._stderr))
        return self.workers[-1]

    def add_group(self, ranks: int = 1, **settings: Any) -> list[Daemon]:
        workers = [self.add_worker(rank=rank, ranks=ranks, **settings) for rank in range(ranks)]
        return [worker.wait_ready() for worker in workers]

    def close(self) -> None:
        """Workers first, so that they drain while there is a leader to report to."""
        for daemons in (self.workers, [self.leader] if self.leader else []):
            for daemon in daemons:
                daemon.terminate()
            for daemon in daemons:
                daemon.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
