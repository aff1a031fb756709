"""KV events: tells routers which blocks a cache holds, and in which tiers.

A router matches prompts by their tokens, and the index has only keys. So callers may send tokens
with their stores, and this package keeps them for as long as their blocks are cached. It sends
nothing itself: `kvferry_leader.monitoring.events` takes the events from here a page at a time.

    feed.py         `EventFeed`: the events of one group, across resets and restarts. Start here.
    announcer.py    compares one index with what routers have been told of it
    token_table.py  the tokens of one index's blocks
    walk.py         visits those blocks a page at a time, each after its parent
    node_queue.py   the blocks that have yet to be published or saved
    requests.py     checks the tokens in a request
    values.py       the events, and the pages in which tokens are passed around
"""
