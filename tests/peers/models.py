"""Small models, whole KV tensors for them, and the part of those that each rank holds."""

import json
from dataclasses import dataclass

import numpy as np

from tests.support import PORT, Group, disk

TOKENS = 16
BLOCKS = 24


@dataclass(frozen=True)
class Model:
    """A model for --model. With one head, it has a latent in place of keys and values."""

    heads: int
    layers: int = 3
    head_size: int = 64

    def write(self, folder):
        config = {"num_hidden_layers": self.layers, "torch_dtype": "float16"}
        if self.heads == 1:
            config |= {"kv_lora_rank": self.head_size - 16, "qk_rope_head_dim": 16}
        else:
            config |= {"num_key_value_heads": self.heads, "head_dim": self.head_size}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def random_kv(self, blocks, seed=0):
        """Return blocks in the documented order: [layers][K, V][heads][tokens][head size]."""
        shape = blocks, self.layers, min(self.heads, 2), self.heads, TOKENS, self.head_size
        return np.random.default_rng(seed).integers(1 << 16, size=shape, dtype=np.uint16)

    def cut(self, kv, ranks):
        """Return each rank's bytes of these blocks."""
        count = max(self.heads // ranks, 1)
        firsts = (rank * self.heads // ranks for rank in range(ranks))
        return [kv[:, :, :, first : first + count].tobytes() for first in firsts]

    def start(self, cluster, client, folder, ranks, name="", blocks=BLOCKS, **settings):
        """Start a group with room for so many whole blocks in each of its three pools."""
        name, size = name or f"tensor-{ranks}", len(self.cut(self.random_kv(1), ranks)[0])
        pools = {"device_size": blocks * size, "host_size": blocks * size}
        pools |= disk(folder / "disk", blocks, -(-size // 4096) * 4096)
        settings = {"model": self.write(folder), "model_id": "test"} | pools | PORT | settings
        return Group(client, cluster.add_group(ranks, group=name, **settings), name)


EIGHT_HEADS, TWO_HEADS, LATENT = Model(8), Model(2), Model(1, head_size=576)
