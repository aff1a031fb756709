"""What must hold of a tree between any two calls."""

from collections import Counter

import numpy as np


def check_tree(tree):
    slots, index = tree.slots, tree.key_table
    everything = range(1, len(tree.filled))
    linked = [slot for slot in everything if tree._slot_node[slot]]
    free = [slot for rows in slots.free for slot in rows._stack[: len(rows)].tolist()]
    held = [slot for slot in everything if slots.pins[slot] and not tree._slot_node[slot]]
    assert sorted(linked + free + held) == list(everything), "free + cached + held is not all"
    assert slots.pins.min() >= 0
    assert all(tree.filled[slot] or slots.pins[slot] for slot in linked)
    assert not tree.filled[free + held].any()

    assert sorted(tree._grid[tree._grid != 0]) == linked, "a block is not in exactly one slot"
    places = (
        tree._slot_node[linked],
        tree._slot_layer_group[linked],
        slots.tier_of(np.array(linked)),
    )
    assert tree._grid[places].tolist() == linked

    queued = [
        (slot, name)
        for name, queue in slots._queues.items()
        for slot, number in zip(
            queue._slots.tolist(), queue._entry_numbers[: queue._end], strict=False
        )
        if slots._sequence_numbers[slot] == number
    ]
    assert sorted(slot for slot, _ in queued) == linked, "a block is not in exactly one queue"
    assert all(slots.retention[slot] == name.retention for slot, name in queued)

    nodes = set(tree._slot_node[linked].tolist())
    tails = [(int(tree._partial_parent[n]), int(tree._partial_tokens[n])) for n in nodes]
    counted = {
        (parent, n): c for parent, of in tree._partial_children.items() for n, c in of.items()
    }
    assert counted == Counter(tail for tail in tails if tail[1])
    assert set(np.flatnonzero(tree._has_partial_children)) == set(tree._partial_children)
    nodes = sorted(nodes | set(tree._partial_children))
    assert len(tree) == len(nodes), "a node has neither a slot nor a child"
    assert index.find(index._keys[nodes]).tolist() == nodes


def check_backlogs(cache):
    for copier in cache._tier_copiers:
        queued = np.flatnonzero(copier._backlog._sequence_numbers)
        assert len(queued) == len(copier._backlog), "a backlog has lost count"
        assert cache.tree._slot_node[queued].all(), "an empty slot is in a backlog"


def check_directory(caches):
    """The directory names each sharing cache for all its keys, and has no keys beside those."""
    shared, everyones = caches.shared, set()
    for bit, source in shared._sources.items():
        keys = source.tree.key_table.all_keys()
        assert all(holders & bit for holders in shared.directory.holders(keys))
        everyones.update(map(tuple, keys.tolist()))
    assert shared.directory.is_purging or len(shared.directory) == len(everyones)
