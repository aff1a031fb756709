"""What must hold of a tree between any two calls."""

from collections import Counter

import numpy as np


def check_tree(tree):
    slots, index = tree.slots, tree._index
    everything = range(1, len(tree.filled))
    linked = [slot for slot in everything if tree._node[slot]]
    free = [slot for rows in slots.free for slot in rows._stack[: len(rows)].tolist()]
    held = [slot for slot in everything if slots.pins[slot] and not tree._node[slot]]
    assert sorted(linked + free + held) == list(everything), "free + cached + held is not all"
    assert slots.pins.min() >= 0
    assert all(tree.filled[slot] or slots.pins[slot] for slot in linked)
    assert not tree.filled[free + held].any()

    assert sorted(tree._grid[tree._grid != 0]) == linked, "a block is not in exactly one slot"
    places = tree._node[linked], tree._group[linked], slots.tier_of(np.array(linked))
    assert tree._grid[places].tolist() == linked

    in_line = [
        (slot, name)
        for name, line in slots._lines.items()
        for slot, ticket in zip(line._slots.tolist(), line._tickets[: line._end], strict=False)
        if slots._tickets[slot] == ticket
    ]
    assert sorted(slot for slot, _ in in_line) == linked, "a block is not in exactly one line"
    assert all(slots.retention[slot] == name.retention for slot, name in in_line)

    nodes = set(tree._node[linked].tolist())
    tails = [(int(tree._tail_parent[n]), int(tree._tail_tokens[n])) for n in nodes]
    counted = {(parent, n): c for parent, of in tree._tails.items() for n, c in of.items()}
    assert counted == Counter(tail for tail in tails if tail[1])
    assert set(np.flatnonzero(tree._has_tails)) == set(tree._tails)
    nodes = sorted(nodes | set(tree._tails))
    assert len(tree) == len(nodes), "a node has neither a slot nor a child"
    assert index.find(index._keys[nodes]).tolist() == nodes


def check_backlogs(cache):
    for mover in cache._movers:
        queued = np.flatnonzero(mover._backlog._tickets)
        assert len(queued) == len(mover._backlog), "a backlog has lost count"
        assert cache.tree._node[queued].all(), "an empty slot is in a backlog"
