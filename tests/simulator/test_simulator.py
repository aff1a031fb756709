from collections import Counter

import pytest

from kvferry_leader.cache import caches, leases, sharing
from kvferry_leader.core import members, order, pools, scheduler, unconfirmed_labels
from kvferry_leader.core.cache.index import tree
from tests.simulator.world import World

SEEDS = 200


@pytest.mark.parametrize("first", [0, pytest.param(100, marks=pytest.mark.slow)])
def test_the_promises_hold_whatever_happens(first):
    seen = Counter()
    for seed in range(first, first + 100):
        print(f"python -m tests.simulator {seed}")
        seen += World(seed).run().seen
    failures = (
        "WORKER_LOST CANCELLED DEADLINE_EXCEEDED DEPENDENCY_FAILED CHECKSUM_MISMATCH IO_ERROR"
    )
    events = "ok unsettled hit declined crossed borrowed prefilled UNKNOWN_HANDOFF"
    assert {*failures.split(), *events.split(), "stuck at joining"} <= set(seen)


def test_a_seed_replays():
    assert World(1).run().seen == World(1).run().seen


def writes_do_not_wait_for_reads(patch):
    wait_for = order.Claim.wait_for
    patch(
        order.Claim,
        "wait_for",
        lambda self, other: other and other.writes and wait_for(self, other),
    )


def the_first_rank_to_join_is_believed(patch):
    take_in = pools.Pool.take_in

    def believe(self, rank, spec, labels):
        believed = members.Labels(self.stamps, None) if len(self.stamps) else labels
        return take_in(self, rank, spec, believed)[:0]

    patch(pools.Pool, "take_in", believe)


def a_lost_worker_counts_as_stopped(patch):
    lost = scheduler.Scheduler.lost

    def forget(self, group, member, why, now):
        lost(self, group, member, why, now)
        for transfer in group.transfers.values():
            transfer.busy.pop(member.rank, None)

    patch(scheduler.Scheduler, "lost", forget)


def stuck_copies_are_ignored_on_joining(patch):
    patch(members.Member, "take_stuck", lambda self, copy: None)


def a_failed_rank_counts_as_done(patch):
    patch(scheduler, "_blame", lambda member, report: None)


def a_worker_that_returns_loses_its_disk(patch):
    def dispute_all(self, rank, labels, valid):
        disputed = (valid | labels).nonzero()[0]
        valid[:] = 0
        return unconfirmed_labels.Comparison(valid != 0, disputed)

    patch(unconfirmed_labels.UnconfirmedLabels, "compare", dispute_all)


def a_block_is_a_hit_before_it_is_written(patch):
    patch(tree.Tree, "_filled_slots", lambda self, nodes: self._grid[nodes])


def a_lease_pins_nothing(patch):
    init = leases.Lease.__init__
    patch(
        leases.Lease, "__init__", lambda self, hit, slots, *rest: init(self, hit, slots[:0], *rest)
    )


def a_reset_keeps_its_generation(patch):
    build = caches.Caches._build

    def keep(self, group, charter, now):
        charter.generation = 1
        return build(self, group, charter, now)

    patch(caches.Caches, "_build", keep)


def a_reset_still_borrows_old_blocks(patch):
    patch(sharing.Holder, "held_for", lambda self, borrower, keys: self.tree.held(keys))


def a_take_goes_to_the_back_of_the_line(patch):
    hand_over = scheduler.Scheduler.hand_over

    def requeue(self, hold, take, now):
        self._due += hold.source.claim.release()
        take.reader.source.inherited = None
        hand_over(self, hold, take, now)

    patch(scheduler.Scheduler, "hand_over", requeue)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("break_rule", "symptom"),
    [
        (writes_do_not_wait_for_reads, "one block at once"),
        (the_first_rank_to_join_is_believed, "labels leaked|wrong bytes"),
        (a_lost_worker_counts_as_stopped, "landed after settling"),
        (stuck_copies_are_ignored_on_joining, "landed after settling|one block at once"),
        (a_failed_rank_counts_as_done, "a rank did not copy"),
        (a_worker_that_returns_loses_its_disk, "has been lost"),
        (a_block_is_a_hit_before_it_is_written, "no store had finished"),
        (a_lease_pins_nothing, "wrong bytes|a promised block"),
        (a_reset_keeps_its_generation, "no store had finished"),
        (a_reset_still_borrows_old_blocks, "no store had finished"),
        (a_take_goes_to_the_back_of_the_line, "wrong bytes|has been lost"),
    ],
)
def test_a_broken_rule_is_caught(monkeypatch, break_rule, symptom):
    break_rule(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):
        list(map(World.run, map(World, range(10 * SEEDS))))
