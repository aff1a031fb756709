"""Decides which of a growing sequence's blocks to store next.

This is the one implementation of "store a sequence's blocks as they fill". `TrackedSequence` is a
layer over it for programs that let kvferry keep their block tables. Connectors, whose engines
keep the tables, reach it through `kvferry_engine`.
"""


class StoreProgress:
    """Records how far one sequence has been stored. It sends nothing itself.

    Each store covers the blocks from `next_block` to the end of what has been computed. A lookup
    stops at the first missing block, so a store that fails or is declined moves `next_block` back,
    and the next store covers the gap too. For example, with 16 tokens in a block:

        32 tokens computed    store blocks 0 and 1    next_block = 2
        48 tokens computed    store block 2           next_block = 3
        that store fails                              next_block = 2
        64 tokens computed    store blocks 2 and 3    next_block = 4

    It is not thread-safe: the thread that steps the sequence makes every call.
    """

    def __init__(
        self, block_tokens: int, cached_tokens: int = 0, *, back_off: bool = False
    ) -> None:
        """Start after the `cached_tokens` that the cache already has.

        With `back_off`, each incomplete store in a row doubles the number of blocks that must fill
        before the next store is due. Without it, the next store is due as soon as there is more.
        """
        self._block_tokens = block_tokens
        self._back_off = back_off
        self._incomplete_stores = 0
        # The first block that the cache neither has in full nor is being sent.
        self.next_block = cached_tokens // block_tokens
        # The sequence's length when its last store started.
        self.last_stored_tokens = cached_tokens
        # No store is due until the sequence is longer than this. Backing off raises it.
        self._due_after_tokens = cached_tokens
        # Whether the sequence was stored in several pieces. Its first blocks are then the least
        # recently used, and would be evicted first unless the whole sequence is refreshed.
        self.needs_refresh = False

    def is_due(self, tokens: int) -> bool:
        """Return whether the sequence's first `tokens` call for a new store."""
        return tokens > self._due_after_tokens and tokens > self.next_block * self._block_tokens

    def on_store_started(self, tokens: int) -> None:
        """Record a store from `next_block` to the end of the first `tokens`."""
        self.needs_refresh |= self.next_block > 0
        self.next_block = tokens // self._block_tokens
        self.last_stored_tokens = self._due_after_tokens = tokens

    def on_store_ended(self, first_block: int, tokens: int, *, complete: bool) -> None:
        """Record how a store ended. It is `complete` unless it failed or had blocks declined."""
        if complete:
            self._incomplete_stores = 0
            return
        self.next_block = min(self.next_block, first_block)
        if self._back_off:
            # Each retry covers everything that is missing, and the blocks past the limit of one
            # call are always declined. Retrying at every block would therefore be quadratic.
            pause_tokens = (2**self._incomplete_stores - 1) * self._block_tokens
            self._due_after_tokens = max(self._due_after_tokens, tokens + pause_tokens)
            self._incomplete_stores += 1

    def abandon_retries(self) -> None:
        """Continue after the last store, even if an earlier one left a gap."""
        self.next_block = self.last_stored_tokens // self._block_tokens

    def restart(self) -> None:
        """Assume that the cache has none of the sequence, so that it is stored from its start."""
        self.next_block = self.last_stored_tokens = self._due_after_tokens = 0
