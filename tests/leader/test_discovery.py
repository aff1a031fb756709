import pytest

from kvferry.daemon.network import machine_id
from kvferry.v1.worker_pb2 import Hello
from kvferry_leader.addresses import locate_worker, reachable_address


@pytest.mark.parametrize(
    ("announced", "peer", "address"),
    [
        ("0.0.0.0:7421", "ipv4:192.0.2.7:50000", "192.0.2.7:7421"),
        ("[::]:7421", "ipv6:%5B2001:db8::7%5D:50000", "[2001:db8::7]:7421"),
        ("[::0]:7421", "ipv6:%5B::ffff:192.0.2.7%5D:50000", "192.0.2.7:7421"),
        ("worker.example:80", "ipv4:192.0.2.7:50000", "worker.example:80"),
        ('x"/../:80', "ipv4:192.0.2.7:50000", ""),
    ],
)
def test_a_worker_is_listed_where_it_can_be_reached(announced, peer, address):
    assert reachable_address(announced, peer) == address


FIRST, SECOND, LOCAL = "ipv4:192.0.2.7:1", "ipv4:192.0.2.8:1", "ipv4:127.0.0.1:1"
FIRST_MAPPED, FIRST_V6 = "ipv6:%5B::ffff:192.0.2.7%5D:1", "ipv6:%5B2001:db8::7%5D:1"


@pytest.mark.parametrize(
    ("port", "sender", "receiver", "cure"),
    [
        # Workers that name their machine are told apart by that alone.
        ("127.0.0.1:5", (FIRST, "a"), (SECOND, "a"), ""),
        ("127.0.0.1:5", (FIRST, "a"), (FIRST, "b"), "--peer-listen"),
        ("[::]:5", (FIRST, "a"), (SECOND, "b"), ""),
        # Another machine's connection that comes from loopback has come through a proxy.
        ("0.0.0.0:5", (LOCAL, "a"), (SECOND, "b"), "--peer-advertise"),
        ("0.0.0.0:5", (LOCAL, "a"), (LOCAL, "a"), ""),
        ("0.0.0.0:5", (LOCAL, machine_id()), (LOCAL, "b"), "--peer-advertise"),
        # Older workers name none.
        ("localhost:5", (LOCAL, ""), (FIRST, ""), "--peer-listen"),
        ("localhost:5", (LOCAL, ""), ("ipv6:%5B::1%5D:1", machine_id()), ""),
        ("[::1]:5", (FIRST, ""), (SECOND, "b"), "--peer-listen"),
        ("[::1]:5", (FIRST, ""), (FIRST_MAPPED, ""), ""),
        ("[::1]:5", (FIRST, ""), (FIRST_V6, ""), ""),
        ("0.0.0.0:5", (FIRST_MAPPED, ""), (SECOND, ""), ""),
        ("[::]:5", (FIRST, ""), (SECOND, ""), "--peer-listen 192.0.2.7:0"),
    ],
)
def test_a_data_port_is_kept_from_a_machine_that_cannot_reach_it(port, sender, receiver, cure):
    theirs = locate_worker(Hello(data_port={"address": port}), *sender)
    reason = theirs.why_unreachable_from(locate_worker(Hello(), *receiver).machine)
    assert cure in reason
    assert bool(reason) == bool(cure)
