"""The prefix cache's index: which keys are cached, in which slots, and how long a hit is.

Start with `tree`, which defines the terms. It finds keys through `key_table`, asks `hit_rules` how
much of a prompt the cached blocks can serve, and gets its slots from the `eviction` package.
`history` remembers why keys have left, in order to explain misses.

The index knows nothing of workers, pools or copies. It imports only `eviction` from the leader, so
`kvferry replay` can run it alone.
"""
