"""From prefill to decode, with real workers. The leader's own tests cover the finer rules."""

import itertools

import pytest

from kvferry import CountMismatch, InvalidRequest
from tests.support import frozen, metric

B = 4
_serials = itertools.count()


@pytest.fixture
def name():
    return f"request {next(_serials)}"


@pytest.mark.parametrize("tokens", [0, 1, B - 1, B, B + 1])
def test_short_prompts_end_once_and_only_kv_that_arrived_counts_as_prefilled(pair, name, tokens):
    (prefill, decode), ids = pair, range(-(-tokens // B))
    data = prefill.fill("device", ids) if tokens else []
    offer = prefill.client.offer(name, prefill.blocks("device", ids))
    taken = decode.client.take(name, decode.blocks("device", ids)).result()
    assert taken.prefilled == offer.result().taken == (tokens > 0)
    assert decode.read("device", ids) == data


@pytest.mark.parametrize("has", [1, 3])
def test_a_receiver_takes_only_what_it_lacks(pair, name, has):
    prefill, decode = pair
    prefill.fill("device", [5, 6, 7])
    offer = prefill.client.offer(name, prefill.blocks("device", [5, 6, 7]))
    lacking = range(has, 3)
    taken = decode.client.take(name, decode.blocks("host", lacking), places=lacking).result()
    assert (taken.prefilled, offer.result().taken) == (has < 3, True)
    assert decode.read("host", lacking) == prefill.read("device", [5, 6, 7][has:])


def test_two_engines_of_one_group_hand_off_too(pair, name):
    group = pair[0]
    data = group.fill("device", [0, 1])
    take = group.client.take(name, group.blocks("device", [3, 2]))
    assert group.client.offer(name, group.blocks("device", [0, 1])).result().taken
    assert (take.result().prefilled, group.read("device", [3, 2])) == (True, data)


def test_a_sender_is_freed_by_a_refusal_at_once_and_otherwise_by_its_timeout(
    two_groups, pair, name
):
    prefill, decode = pair
    outcomes = "taken", "declined", "expired", "dropped"

    def counts():
        leader = two_groups[0].leader
        return [metric(leader, "kvferry_handoffs_total", outcome=each) for each in outcomes]

    before = counts()
    prefill.fill("device", [0])
    offers = [
        prefill.client.offer(f"{name}.{n}", prefill.blocks("device", [0]), timeout=timeout)
        for n, timeout in enumerate([3600, 0.1, 3600])
    ]
    decode.client.decline(f"{name}.0")
    assert not offers[0].result().taken
    assert (offers[1].exception().reason, offers[1].exception().settled) == (
        "DEADLINE_EXCEEDED",
        True,
    )
    assert (prefill.state().offers, prefill.state().waiting) == (1, 0)
    offers[2].cancel()
    assert offers[2].exception().reason == "CANCELLED"
    late = decode.client.take(f"{name}.1", decode.blocks("device", [0])).exception()
    assert (late.reason, "nobody took" in str(late)) == ("UNKNOWN_HANDOFF", True)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [0, 1, 1, 1]


def test_an_expiring_offer_stops_a_take_and_frees_the_blocks_only_once_it_has_stopped(pair, name):
    prefill, decode = pair
    prefill.fill("device", [0])
    with frozen(decode.workers[1]):
        offer = prefill.client.offer(name, prefill.blocks("device", [0]), timeout=0.3)
        take = decode.client.take(name, decode.blocks("device", [0]), timeout=3600)
        prefill.fill("device", [0])  # This waits until the offer has expired.
        assert (offer.done(), take.done()) == (False, False)
    for error in (take.exception(), offer.exception()):
        assert (error.reason, error.settled) == ("DEADLINE_EXCEEDED", True)
    assert decode.copy("device", [0], "host", [0]).exception().reason == "BLOCK_EMPTY"


def test_the_client_refuses_a_bad_handoff_without_asking_the_leader(pair):
    client, blocks = pair[0].client, pair[0].blocks("device", [0])
    for bad in ("", "a\nb", None, 7):
        with pytest.raises(InvalidRequest, match="handoff id"):
            client.offer(bad, blocks)
    for only in ([], [0, 1]):
        with pytest.raises(CountMismatch):
            client.take("any", blocks, places=only)
