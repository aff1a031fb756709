"""Daemons of the engine's own. They are started again if they die, and end with the engine."""

import json
import logging
import os
import subprocess
import sys
import threading

from kvferry import Unsupported
from kvferry_vllm.retrying import Attempts

log = logging.getLogger("vllm.kvferry")

_RESTART_AFTER_S = 1


class PrivateDaemon:
    """Owns one leader or worker process, and starts it again whenever it exits."""

    def __init__(self, command: str, token: str, **settings: object) -> None:
        self._command, self._settings = command, settings | {"metrics": "127.0.0.1:0"}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("KVFERRY_")}
        self._environment = inherited | {"KVFERRY_TOKEN": token}
        self._closing, self._changing = threading.Event(), threading.Lock()
        self._process = self._start()
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise Unsupported(f"kvferry's private {command} could not start; it has said why above")
        self.address: str = json.loads(line)["address"]
        if "listen" in settings:
            self._settings["listen"] = self.address
        threading.Thread(target=self._keep_running, name="kvferry-private", daemon=True).start()

    def close(self) -> None:
        with self._changing:
            self._closing.set()
            self._process.terminate()

    def _start(self) -> "subprocess.Popen[bytes]":
        given = {name.replace("_", "-"): v for name, v in self._settings.items() if v is not None}
        command = [sys.executable, "-P", "-m", "kvferry_cli", self._command, "--supervised"]
        return subprocess.Popen(
            [*command, "--log-level=warning", *(f"--{name}={v}" for name, v in given.items())],
            stdin=subprocess.PIPE,  # it closes however the engine dies, and the daemon then ends
            stdout=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
        )

    def _keep_running(self) -> None:
        restarts = Attempts(f"kvferry's private {self._command} cannot be started again")
        while True:
            self._process.wait()
            with self._process:  # This closes its pipes.
                pass
            if self._closing.wait(_RESTART_AFTER_S):
                return
            with restarts.attempt(), self._changing:
                if not self._closing.is_set():
                    self._process = self._start()
                    log.warning("kvferry's private %s had exited; started it again", self._command)
