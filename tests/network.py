"""Machines for tests: network namespaces that are joined to each other and to nothing else."""

import contextlib
import ctypes
import functools
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

HERE, HERE_V6 = "10.0.0.1", "fd00::1"
_INSIDE = "IN_OWN_NETWORK"
_serials = itertools.count(2)


def run(command):
    subprocess.run(command.split(), check=True)


def in_own_network(test):
    """Runs the test again in a new namespace, on a machine whose address is HERE.

    Its eth0 is also the switch that the other machines are plugged into.
    """

    @functools.wraps(test)
    def with_switch(**fixtures):
        run("ip link add eth0 type bridge")
        run(f"ip address add {HERE}/24 dev eth0")
        run("ip link set eth0 up")
        return test(**fixtures)

    return in_loopback_network(with_switch)


def in_loopback_network(test):
    """Runs the test again in a new namespace, which has no interface but loopback."""

    @functools.wraps(test)
    def outside(**fixtures):
        if os.environ.get(_INSIDE):
            run("ip link set lo up")
            return test(**fixtures)
        if not all(map(shutil.which, ("ip", "tc", "unshare"))):
            pytest.skip("ip, tc and unshare are not installed")
        if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            pytest.skip("making a network namespace needs root")
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        command = ["unshare", "--net", sys.executable, "-m", "pytest", "-q", name]
        subprocess.run(command, cwd=ROOT, env=os.environ | {_INSIDE: "1"}, check=True)
        return None

    return outside


class Machine:
    """Another machine on the same switch. It lasts as long as the test's process."""

    def __init__(self):
        serial = next(_serials)
        self.address, self._port = f"10.0.0.{serial}", f"port{serial}"
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.address_v6 = f"fd00::{serial}"
        run(f"ip link add {self._port} type veth peer name eth0 netns {self._holder.pid}")
        run(f"ip link set {self._port} master eth0 up")
        with self.entered():
            run("ip link set lo up")
            run(f"ip address add {self.address}/24 dev eth0")
            run("ip link set eth0 up")

    @contextlib.contextmanager
    def entered(self):
        """Processes that are started within, and sockets that are opened, are on this machine."""
        libc = ctypes.CDLL(None)
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path(f"/proc/{self._holder.pid}/ns/net").open() as there,
        ):
            assert libc.setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                assert libc.setns(home.fileno(), 0) == 0

    def add_ipv6(self):
        """Gives it `address_v6`, and the first machine HERE_V6."""
        run(f"ip address replace {HERE_V6}/64 dev eth0 nodad")
        with self.entered():
            run(f"ip address add {self.address_v6}/64 dev eth0 nodad")

    @contextlib.contextmanager
    def cut_off(self):
        """Its packets vanish. No connection is closed, and it sees no link go down."""
        run(f"ip link set {self._port} nomaster")
        try:
            yield
        finally:
            run(f"ip link set {self._port} master eth0")

    @contextlib.contextmanager
    def kept_from(self, other):
        """Packets between the two vanish, and both still reach HERE."""
        for machine in (self, other):
            run(f"ip link set {machine._port} type bridge_slave isolated on")
        try:
            yield
        finally:
            for machine in (self, other):
                run(f"ip link set {machine._port} type bridge_slave isolated off")

    @contextlib.contextmanager
    def slowed_down(self):
        """It receives 2.5 MB a second."""
        run(f"tc qdisc add dev {self._port} root tbf rate 20mbit burst 128k latency 20ms")
        try:
            yield
        finally:
            run(f"tc qdisc del dev {self._port} root")
