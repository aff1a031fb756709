import pytest

from kvferry_leader.discovery import reachable_address


@pytest.mark.parametrize(
    ("announced", "peer", "address"),
    [
        ("0.0.0.0:7421", "ipv4:192.0.2.7:50000", "192.0.2.7:7421"),
        ("[::]:7421", "ipv6:%5B2001:db8::7%5D:50000", "[2001:db8::7]:7421"),
        ("worker.example:80", "ipv4:192.0.2.7:50000", "worker.example:80"),
        ('x"/../:80', "ipv4:192.0.2.7:50000", ""),
    ],
)
def test_a_worker_is_listed_where_it_can_be_reached(announced, peer, address):
    assert reachable_address(announced, peer) == address
