"""Names the namespace that a group's blocks belong to, and holds what the leader knows of it.

Two groups use one namespace only if each rank's block means the same in both. The name is a hash of
all that decides this. It is part of the released format of objects, so the text that is hashed must
never change.

A model id that a group merely took from its first engine is left out, because engines of another
identity may use that group later. Each batch records a hash of that id instead.
"""

import json
from hashlib import blake2b

import numpy as np

from kvferry.errors import InvalidRequest
from kvferry.v1.worker_pb2 import Batch, Listing, Watch
from kvferry.validation import limits
from kvferry_leader.core.cache import block_metadata
from kvferry_leader.core.cache.index.hit_rules import HitRules
from kvferry_leader.core.cache.objects.index import ObjectIndex, StoredBatch
from kvferry_leader.core.cluster.group import Group

# Opening a cache waits this long for the first listing, so that the first lookups can hit.
_FIRST_LISTING_WAIT_S = 2.0


def namespace_name(group: Group, rules: HitRules) -> str:
    """Return the name of the namespace that this group's blocks belong to."""
    format = group.format
    ranks = [
        [
            block.block_bytes,
            block.stripe_ranks,
            [
                [s.name, s.layers.start, s.layers.stop, s.heads.start, s.heads.stop, s.rows]
                for s in block.shards
            ],
        ]
        for block in group.split.ranks
    ]
    model_id = None if group.model_id_is_from_engine else format.model_id
    model = [model_id, format.dtype, format.block_tokens, format.shape, format.order, format.split]
    text = json.dumps([model, group.sharing_domain, ranks, rules.signature])
    return blake2b(text.encode(), digest_size=16).hexdigest()


def model_digest(group: Group) -> int:
    """Return the hash of the group's model id, which each of its batches records."""
    return int.from_bytes(blake2b(group.format.model_id.encode(), digest_size=8).digest())


class Namespace:
    """Owns the index of one namespace, which all of this leader's groups that use it share.

    The index holds this leader's own uploads, and the batches that a worker has listed.
    """

    def __init__(self, url: str, name: str, group: Group, rules: HitRules, now: float) -> None:
        """`group` and `rules` are those of any cache that has this namespace."""
        self.url, self.name = url, name
        self.index = ObjectIndex(rules.layer_group_count)
        block_bytes = group.split.bytes_kept(in_stripes=True)[0]
        self.watch = Watch(namespace=name, ranks=group.ranks, block_bytes=block_bytes)
        self.problem = ""  # This says why the last listing failed.
        self.is_listed = False  # All that the store had at some time is in the index.
        self.stored_bytes = 0
        self.created_at = self.used_at = now
        self._rules = rules
        self._clock_offset_ms = 0
        self._unconfirmed: set[str] = set()  # The new watcher has yet to report these batches.

    def is_awaited(self, now: float) -> bool:
        """Whether a cache that is being opened should wait for the first listing."""
        is_new = now < self.created_at + _FIRST_LISTING_WAIT_S
        return is_new and not (self.is_listed or self.problem)

    def new_batch_name(self, stamp: int, now: float) -> str:
        """Return a name that sorts by time, and that no other leader will use."""
        return f"{self._clock_offset_ms + int(now * 1000):013d}-{stamp:016x}"

    def on_new_watcher(self) -> None:
        """Expect every batch to be reported again, since any may have gone while nobody watched."""
        self._unconfirmed = {name for name, b in self.index.batches.items() if b.is_uploaded}

    def on_listing(self, listing: Listing, now: float) -> None:
        """Apply a watcher's report of the batches that have come and gone."""
        batches = [self._read_batch(batch) for batch in listing.added]
        self.problem, self.stored_bytes = listing.error, listing.stored_bytes
        self._clock_offset_ms = listing.clock_ms - int(now * 1000)
        for batch in filter(None, batches):
            self._unconfirmed.discard(batch.name)
            self.index.add(batch)
        for name in listing.removed:
            self.index.remove(name)
        if listing.complete:
            self.is_listed = True
            while self._unconfirmed:
                self.index.remove(self._unconfirmed.pop())

    def _read_batch(self, batch: Batch) -> StoredBatch | None:
        """Return a listed batch, or None if its metadata does not fit this namespace."""
        count, extra_bytes = divmod(len(batch.notes), block_metadata.FIELDS.itemsize)
        if extra_bytes:
            raise InvalidRequest(
                f"the listed batch {batch.name!r:.60} has {len(batch.notes)} bytes of block"
                f" metadata, which is no multiple of {block_metadata.FIELDS.itemsize}"
            )
        metadata = np.frombuffer(batch.notes, block_metadata.FIELDS)
        if count > limits.BLOCKS_PER_BATCH or metadata["tail_tokens"].any():
            return None
        is_intact = block_metadata.are_intact(metadata, self._rules).all()
        return StoredBatch(batch.name, batch.model_digest, metadata) if is_intact else None
