"""The prefix cache: turns lookups, loads and stores of keys into copies of blocks.

Each group has one cache. It keeps blocks in an ordered list of tiers, which are the group's `host`
and `disk` pools. A *slot* is the cache's number for one block of one tier. Workers know nothing of
the cache: they copy blocks and keep their labels, from which a new leader rebuilds the index.

    manager.py         opens, resets and restores each group's cache, and passes requests to it
    config.py          the cache config, which the workers keep for later leaders
    cache.py           `Cache`: one group's lookups, loads and stores. Start here.
    requests.py        checks the fields of a request
    load.py, store.py  the copies of one load or store, and what happens when they end
    leases.py          keeps a hit's blocks from being evicted until they are loaded
    sources.py         the interface of the places that a hit's blocks can come from
    remote.py          remote hits, whose blocks come from other groups' caches
    directory.py       which of those caches has each key
    objects/           the object store, as the last tier
    importer.py        keeps blocks from other sources in the group's own cache
    drain.py           copies a group's most valuable blocks elsewhere before it leaves
    drains.py          starts and cancels those drains, and says which groups are leaving
    block_queue.py     a queue of blocks by key, for uploads and drains
    offload.py         which blocks are copied to a slower tier, and in what order
    tier_copier.py     background copies between tiers: offloading and onboarding
    restore.py         rebuilds the index from the workers' labels
    tiers.py           the list of tiers, and how slots map to their pools' blocks
    task.py            how the cache receives the completions of its operations
    resets.py          keeps blocks from before a reset from coming back as remote hits
    removal.py         removes one tenant's blocks, and erases bytes from disks and objects
    totals.py          the counters, and the reasons for misses
    explain.py         tells an operator where a prompt's blocks are
    block_metadata.py  what the workers keep with each cached block
    events/            turns changes in the cache into KV events, for routers
    index/             which keys are in which slots, and how long a hit is
    eviction/          which slots are free or pinned, and which is evicted next

All that is kept for a full block is in numpy arrays, so that neither the garbage collector nor a
growing dict ever pauses the leader. Row 0 of each array stands for "none".
"""
