"""The KV events that the core produces, and the pages in which tokens are passed around."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.v1.cache_pb2 import LayerGroup
from kvferry_leader.core.cache.index.key_table import Keys

# Events name a block by the first 8 bytes of its key, so every group and every leader agrees.
BlockHashes = NDArray[np.uint64]


class Namespace(NamedTuple):
    """What a router's query must have, besides the tokens, to match a block. "" means none."""

    cache_salt: str
    lora_name: str


class TokenPage(NamedTuple):
    """The tokens of some full blocks. Each field has an entry for each block."""

    namespaces: list[Namespace]
    keys: Keys
    parents: Keys  # A prompt's first block has zeros here.
    tokens: NDArray[np.uint32]


class Place(NamedTuple):
    """Where an event says that blocks are: in one tier, for one layer group."""

    pool: str
    layer_group_index: int
    layer_group: LayerGroup


class BlocksStored(NamedTuple):
    """These blocks can now be hit in this place. Parents come before their children."""

    place: Place
    blocks: TokenPage


class BlocksRemoved(NamedTuple):
    """These blocks have left this place. They may still be in another."""

    place: Place
    hashes: BlockHashes


class AllBlocksCleared(NamedTuple):
    """Every earlier event is void."""


Event = BlocksStored | BlocksRemoved | AllBlocksCleared


def block_hashes(keys: Keys) -> BlockHashes:
    return keys[:, 0]
