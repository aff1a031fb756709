"""A router's index of one group, which knows only what vLLM's event format tells it."""

from collections import defaultdict

import msgspec

HOST, DISK = "CPU", "STORAGE"


class Router:
    def __init__(self):
        # By medium and layer group, and then by hash: a block's parent, tokens, salt and adapter.
        self._places = defaultdict(dict)
        self.orphans = 0  # Blocks that were announced before their parents, or without them.

    @property
    def blocks(self):
        return {place: blocks for place, blocks in self._places.items() if blocks}

    def apply(self, payload):
        _, events, rank = msgspec.msgpack.decode(payload)
        assert rank == 0
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self._places.clear()
            elif event["type"] == "BlockStored":
                self._store(event, self._places[event["medium"], event["group_idx"]])
            else:
                assert event["type"] == "BlockRemoved"
                for block in event["block_hashes"]:
                    self._places[event["medium"], event["group_idx"]].pop(block, None)
        return events

    def _store(self, event, blocks):
        parent, size, tokens = event["parent_block_hash"], event["block_size"], event["token_ids"]
        assert len(tokens) == size * len(event["block_hashes"])
        self.orphans += parent is not None and not any(parent in b for b in self._places.values())
        names = event.get("cache_salt"), event["lora_name"]
        for at, block in enumerate(event["block_hashes"]):
            blocks[block] = parent, tuple(tokens[at * size :][:size]), *names
            parent = block

    def overlap(self, tokens, block_tokens=4, media=(HOST, DISK), cache_salt=None, lora_name=None):
        """Return how many leading tokens are in the first layer group, in any of these media."""
        by_content = {
            content: block for m in media for block, content in self._places[m, 0].items()
        }
        tokens, parent = tuple(tokens), None
        for start in range(0, len(tokens) + 1, block_tokens):
            content = parent, tokens[start : start + block_tokens], cache_salt, lora_name
            if (parent := by_content.get(content)) is None:
                return start
        raise AssertionError("a block had no tokens")
