"""`python -m tests.simulator FIRST [COUNT]` runs seeds, and stops at the first that fails."""

import sys
from collections import Counter

from tests.simulator.world import World

first, count = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
seen = Counter()
for seed in range(first, first + count):
    try:
        seen += World(seed).run().seen
    except BaseException as error:
        error.add_note(f"seed {seed}")
        raise
print(f"{count:,} seeds passed:", ", ".join(f"{n:,} {what}" for what, n in seen.most_common()))
