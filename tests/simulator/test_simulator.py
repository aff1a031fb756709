from collections import Counter

import numpy as np
import pytest

from kvferry import Cancelled
from kvferry.protocol.terms import TermFence
from kvferry_leader.core.cache import leases, manager, removal, resets, sources
from kvferry_leader.core.cache.events import announcer, feed
from kvferry_leader.core.cache.index import tree
from kvferry_leader.core.cache.objects import uploader
from kvferry_leader.core.cache.objects.index import StoredBatch
from kvferry_leader.core.cluster import pool, resplit, unconfirmed_labels, worker_session
from kvferry_leader.core.transfers import admission, dependencies, fencing, scheduler
from tests.simulator import cache_user, world
from tests.simulator.world import World

SEEDS = 200


def run_seeds(seeds):
    """Run each seed under the oracle, and count what happened."""
    seen = Counter()
    for seed in seeds:
        print(f"python -m tests.simulator {seed}")
        seen += World(seed).run().seen
    return seen


def test_the_promises_hold_in_a_few_runs():
    assert {"ok", "hit", "WORKER_LOST"} <= set(run_seeds(range(SEEDS, SEEDS + 25)))


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 100])
def test_the_promises_hold_whatever_happens(first):
    seen = run_seeds(range(first, first + 100))
    failures = (
        "WORKER_LOST CANCELLED DEADLINE_EXCEEDED DEPENDENCY_FAILED CHECKSUM_MISMATCH IO_ERROR"
    )
    merging = "merged transfers", "merged stores", "not merged", "merged cancel"
    events = "ok unsettled hit declined prefilled UNKNOWN_HANDOFF"
    assert {
        *failures.split(),
        *events.split(),
        "stuck at joining",
        "remote hit",
        "between groups",
        "router hit",
        "router hit on disk",
        "snapshot",
        "tokens reloaded",
        "tokens supplied",
        *merging,
        *("slices", "stripes joined", "upload", "download", "import", "drained", "contained"),
        *("old term refused", "forgotten", "erased", "missed: evicted", "missed: reset"),
    } <= set(+seen)


def test_a_seed_replays():
    assert World(1).run().seen == World(1).run().seen


@pytest.mark.slow
def test_no_removed_block_comes_back_where_every_user_removes_often(monkeypatch):
    monkeypatch.setattr(cache_user, "SHARE_OF_REMOVING_USERS", 1)
    monkeypatch.setattr(cache_user, "REMOVALS", {"remove": 3})
    seen = sum((World(seed).run().seen for seed in range(40)), Counter())
    assert seen["erased"] > 0


def writes_do_not_wait_for_reads(patch):
    wait_for = dependencies.Claim.wait_for
    patch(
        dependencies.Claim,
        "wait_for",
        lambda self, other: other.writes and wait_for(self, other),
    )


def the_first_rank_to_join_is_believed(patch):
    merge_labels = pool.Pool.merge_labels

    def believe(self, rank, spec, labels):
        believed = worker_session.Labels(self.stamps, None) if len(self.stamps) else labels
        return merge_labels(self, rank, spec, believed)[:0]

    patch(pool.Pool, "merge_labels", believe)


def a_lost_worker_counts_as_stopped(patch):
    on_worker_lost = fencing.Fencing.on_worker_lost

    def forget(self, group, worker, why, now):
        on_worker_lost(self, group, worker, why, now)
        for copy in self._scheduler.copies_of(group):
            copy.busy_workers.pop(worker.rank, None)

    patch(fencing.Fencing, "on_worker_lost", forget)


def stuck_copies_are_ignored_on_joining(patch):
    patch(worker_session.WorkerSession, "add_stuck_copy", lambda self, copy: None)


def a_failed_rank_counts_as_done(patch):
    patch(scheduler, "_reported_error", lambda worker, report: None)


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
    rebuild = manager.CacheManager._rebuild

    def keep(self, group, config, now):
        config.generation = 1
        return rebuild(self, group, config, now)

    patch(manager.CacheManager, "_rebuild", keep)


def a_reset_still_hits_old_remote_blocks(patch):
    patch(
        sources.CacheSource, "find_for", lambda self, reader, keys: self.tree.find_full_blocks(keys)
    )


def a_reset_still_hits_old_objects(patch):
    patch(sources.CacheSource, "accepts", lambda self, blocks: np.ones(len(blocks), bool))
    patch(sources.CacheSource, "can_serve", lambda *_, **__: False)


def a_tenants_reset_still_hits_old_remote_blocks(patch):
    patch(resets, "may_belong_to", lambda blocks, *_: np.zeros(len(blocks), bool))


def an_erase_leaves_the_empty_blocks(patch):
    choose = removal.choose_blocks
    patch(removal, "choose_blocks", lambda pool, *rest: choose(pool, *rest) & pool.labelled)


def workers_obey_any_term(patch):
    patch(TermFence, "check", lambda self, term: None)


def every_rank_pulls_from_the_same_rank(patch):
    plan_slices = resplit.plan_slices

    def plan_nothing(target, source, by_shards):
        is_possible = len(target.split.ranks) <= len(source.split.ranks)
        return () if is_possible else plan_slices(target, source, by_shards)

    patch(resplit, "plan_slices", plan_nothing)


def an_upload_lists_its_blocks_backwards(patch):
    patch(
        uploader,
        "StoredBatch",
        lambda name, model, blocks, **fields: StoredBatch(name, model, blocks[::-1], **fields),
    )
    patch(uploader, "blocks_per_batch", lambda *_: 2)
    patch(uploader, "_MAX_WAIT_FOR_BATCH_S", 0.5)


def a_take_claims_its_source_anew(patch):
    claim_source = scheduler.Scheduler._claim_source

    def claim_anew(self, copy, inherited=None):
        if inherited:
            self._queue += self._tracker(copy.source_side.source.pool).release(inherited)
        claim_source(self, copy)

    patch(scheduler.Scheduler, "_claim_source", claim_anew)


def merged_transfers_ignore_conflicts_among_themselves(patch):
    patch(admission, "check_targets", lambda *_: None)


def one_cancel_stops_a_whole_merged_copy(patch):
    patch(scheduler.Scheduler, "finish_soon", lambda self, copy: self.stop(copy, Cancelled("no")))


def merged_stores_do_not_wait_apart(patch):
    patch(scheduler.Scheduler, "can_start_now", lambda *_: True)


def routers_hear_only_of_blocks_that_leave_every_tier(patch):
    patch(announcer.Announcer, "on_nodes_changed", lambda self, nodes: None)


def routers_keep_the_blocks_of_a_replaced_index(patch):
    patch(feed.EventFeed, "_clear", lambda self: None)


def routers_are_not_told_of_a_stalled_disk(patch):
    sweep = announcer.Announcer.sweep
    patch(announcer.Announcer, "sweep", lambda self: hasattr(self, "_sweep") or sweep(self))


def a_snapshot_is_empty(patch):
    patch(announcer.Announcer, "repeat", lambda self, nodes: [])


def only_depose_leaders(patch):
    faults = {"depose_leader": 0.3, "break_stream": 1}
    patch(world, "FAULTS", dict.fromkeys(world.FAULTS, 0) | faults)


def only_look_up_and_remove(patch):
    quiet = {"submit": 0, "submit_batch": 0, "cancel": 0, "work": 100}
    patch(world, "EVERYDAY", world.EVERYDAY | quiet)
    patch(world, "FAULTS", dict.fromkeys(world.FAULTS, 0))
    patch(cache_user, "ACTIONS", {"store": 2, "lookup": 10})
    patch(cache_user, "REMOVALS", {"remove": 0.5})
    patch(cache_user, "SHARE_OF_REMOVING_USERS", 1)


# These show too seldom among all the other actions, so their worlds have fewer kinds.
NARROWED_WORLDS = {
    workers_obey_any_term: only_depose_leaders,
    a_tenants_reset_still_hits_old_remote_blocks: only_look_up_and_remove,
}
# Few seeds catch these, so the search starts just before one that does.
FIRST_SEEDS = {a_take_claims_its_source_anew: 730}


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
        (a_reset_still_hits_old_remote_blocks, "no store had finished"),
        (a_reset_still_hits_old_objects, "no store had finished"),
        (a_tenants_reset_still_hits_old_remote_blocks, "no store had finished"),
        (an_erase_leaves_the_empty_blocks, "erased bytes are on disk"),
        (workers_obey_any_term, "has been lost|wrong bytes"),
        (every_rank_pulls_from_the_same_rank, "other layers or heads"),
        (an_upload_lists_its_blocks_backwards, "names another block"),
        (a_take_claims_its_source_anew, "wrong bytes|has been lost"),
        (merged_transfers_ignore_conflicts_among_themselves, "conflict with each other"),
        (one_cancel_stops_a_whole_merged_copy, "nobody cancelled"),
        (merged_stores_do_not_wait_apart, "through another call's source"),
        (routers_hear_only_of_blocks_that_leave_every_tier, "a router"),
        (routers_keep_the_blocks_of_a_replaced_index, "a router"),
        (routers_are_not_told_of_a_stalled_disk, "a router"),
        (a_snapshot_is_empty, "a late router"),
    ],
)
def test_a_broken_rule_is_caught(monkeypatch, break_rule, symptom):
    if narrow := NARROWED_WORLDS.get(break_rule):
        narrow(monkeypatch.setattr)
    with monkeypatch.context() as broken:
        break_rule(broken.setattr)
        with pytest.raises(AssertionError, match=symptom):  # noqa: PT012 - any seed may raise
            for seed in range(FIRST_SEEDS.get(break_rule, 0), 10 * SEEDS):
                World(seed).run()
    World(seed).run()  # The broken rule was the cause, since the seed passes without it.
