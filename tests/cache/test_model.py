"""The tree against a naive reference, through random operations."""

import itertools
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest

from kvferry import FullAttention, RecurrentState, Retention, SlidingWindow
from kvferry_leader.core.cache.index.history import Fate
from kvferry_leader.core.cache.index.key_table import KeyTable
from kvferry_leader.core.cache.index.tree import slots_in
from tests.cache.instant_tree import ROOT, InstantTree, as_keys
from tests.cache.invariants import check_tree

B = 4
LAYERS = [FullAttention(), SlidingWindow(3), SlidingWindow(7), SlidingWindow(9), RecurrentState()]


@dataclass(eq=False)
class Block:
    filled: bool = False
    pins: int = 0
    priority: int = 35
    duration: float | None = None
    used_at: float = 0
    turn: int = 0


class Reference:
    """Every rule spelt out, one block at a time."""

    def __init__(self, capacity, layers):
        self.capacity, self.layers = capacity, layers
        self.blocks = {}  # by name and layer group
        self.dropped = []  # those that may still be pinned
        self.turns = itertools.count(1)
        self.now = 0

    def needs(self, layer, full, tokens):
        if isinstance(layer, SlidingWindow):
            first = max(0, (full * B + tokens - (layer.tokens - 1)) // B)
        else:
            first = max(0, full - (not tokens)) if layer == RecurrentState() else 0
        return [*range(min(first, full), full), *([full] if tokens else [])]

    def lookup(self, names, tails, retention):
        ends = [(full, 0, None) for full in range(len(names) + 1)] + tails
        for full, tokens, tail in sorted(ends, reverse=True):
            path = [*names[:full], tail]
            cells = sorted(
                (position, group)
                for group, layer in enumerate(self.layers)
                for position in self.needs(layer, full, tokens)
            )
            found = [(at, self.blocks.get((path[at], group))) for at, group in cells]
            if all(block and block.filled for _, block in found):
                self.use(found, retention)
                return (full, tokens), [block for _, block in found]
        raise AssertionError("no blocks at all are always acceptable")

    def admit(self, names, wanted, retention):
        cells = [
            (p, g) for p in range(len(names)) for g, bits in enumerate(wanted) if bits[p] == "1"
        ]
        ours = {(names[position], group) for position, group in cells}
        new, used = [], []
        for position, group in cells:
            if (cell := (names[position], group)) not in self.blocks and self.make_room(ours):
                new.append(self.blocks.setdefault(cell, Block(pins=1)))
            if cell in self.blocks:
                used.append((position, self.blocks[cell]))
        self.use(used, retention)
        return new

    def make_room(self, spared):
        if len(self.blocks) + sum(block.pins > 0 for block in self.dropped) < self.capacity:
            return True
        open_to = [c for c, block in self.blocks.items() if not block.pins and c not in spared]
        if open_to:
            del self.blocks[
                min(open_to, key=lambda c: (self.blocks[c].priority, self.blocks[c].turn))
            ]
        return bool(open_to)

    def use(self, blocks, retention):
        for position, block in reversed(blocks):
            block.turn, block.used_at = next(self.turns), self.now
            for span in retention:
                if span.start <= position * B < (span.end or math.inf):
                    block.priority, block.duration = span.priority, span.duration

    def drop(self, chosen):
        for cell in [cell for cell, block in self.blocks.items() if chosen(cell, block)]:
            self.dropped.append(self.blocks.pop(cell))

    def wait(self, seconds):
        self.now += seconds
        for block in sorted(self.blocks.values(), key=lambda block: block.turn):
            if block.duration and block.used_at + block.duration <= self.now:
                block.priority, block.duration, block.turn = 35, None, next(self.turns)


def tail_name(parent, tokens):
    return 1000 + parent * B + tokens


@pytest.mark.parametrize("seed", range(40))
def test_the_tree_does_what_the_rules_say(seed):
    rng = random.Random(seed)
    capacity, layers = rng.randint(1, 24), rng.sample(LAYERS, rng.randint(1, 3))
    cache, reference = InstantTree(capacity, layers), Reference(capacity, layers)
    tree, holds, names_used = cache.tree, [], set()

    def end_hold(slots, blocks, is_store):
        if is_store and rng.random() < 0.85:
            tree.mark_filled(slots)
            for block in blocks:
                block.filled = True
        elif is_store:
            tree.drop(slots, Fate.DAMAGED)
            reference.drop(lambda _, block: block in blocks)
        tree.slots.unpin(slots)
        for block in blocks:
            block.pins -= 1

    for _ in range(200):
        path = [rng.random() < 0.3 for _ in range(rng.randint(0, 5))]
        names = list(itertools.accumulate(path, lambda name, right: 2 * name + right, initial=1))[
            1:
        ]
        parent, tokens = names[-1] if names else ROOT, rng.randint(1, B - 1)
        spans = [Retention(rng.choice([0, 35, 90]), rng.randint(0, 9), rng.choice([10, None]))]
        retention = rng.choice([[], [], spans, [Retention(rng.choice([9, 60]), duration=3)]])
        match rng.choices(["store", "lookup", "end", "replace", "wait"], [5, 5, 8, 1, 1])[0]:
            case "store":
                tail = (tokens, parent) if rng.random() < 0.4 or not names else None
                names += [tail_name(parent, tokens)] if tail else []
                wanted = ["".join(rng.choices("01", [1, 6], k=len(names))) for _ in layers]
                slots = cache.admit(names, wanted, retention, tail=tail).slots
                holds.append((slots, reference.admit(names, wanted, retention), True))
                assert len(slots) == len(holds[-1][1])
                names_used.update(names)
            case "lookup":
                parents = [ROOT, *names]
                hinted = [(at, n, tail_name(parents[at], n)) for at, n in cache.match(names).hints]
                every = [
                    (a, n, tail_name(p, n)) for a, p in enumerate(parents) for n in range(1, B)
                ]
                hit = cache.lookup(names, retention, hinted)
                expected, blocks = reference.lookup(names, every, retention)
                assert (hit[:2], len(slots_in(hit.grid))) == (expected, len(blocks))
                tree.slots.pin(slots_in(hit.grid))
                for block in blocks:
                    block.pins += 1
                holds.append((slots_in(hit.grid), blocks, False))
            case "end" if holds:
                end_hold(*holds.pop(rng.randrange(len(holds))))
            case "replace":
                tree.drop_partial_block(as_keys([old := tail_name(parent, tokens)]))
                reference.drop(lambda cell, _, old=old: cell[0] == old)
            case "wait":
                cache.wait(2)
                reference.wait(2)
        while len(holds) > 3:
            end_hold(*holds.pop(0))
        check_tree(tree)
        names = sorted(names_used)
        held = np.argwhere(tree._grid[tree.key_table.find(as_keys(names))][:, :, 0])
        assert {(names[row], group) for row, group in held.tolist()} == set(reference.blocks)

    for hold in holds:
        end_hold(*hold)
    tree.slots.unpin(tree.slots.acquire(0, capacity, tree._evict))
    assert (len(tree), len(tree.slots.free[0])) == (0, capacity)


@pytest.mark.parametrize("seed", range(5))
def test_the_index_is_a_dict(seed):
    rng, index, rows = random.Random(seed), KeyTable(64), {}
    for _ in range(300):
        names = rng.choices(range(100), k=rng.randint(0, 64 - len(rows)))
        for name, row in zip(names, index.find_or_add(as_keys(names)).tolist(), strict=True):
            assert rows.setdefault(name, row) == row
        gone = rng.sample(list(rows), rng.randint(0, len(rows)))
        index.remove(np.array([rows.pop(name) for name in gone], np.intp))
        assert index.find(as_keys(range(100))).tolist() == [rows.get(n, 0) for n in range(100)]
        assert len(index) == len(set(rows.values())) == len(rows)
