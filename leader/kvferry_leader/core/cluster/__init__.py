"""What the leader knows of the cluster: its groups, their workers, and their pools of blocks.

A group is the workers that together hold one model replica's KV, one worker for each rank. A pool
is a numbered set of blocks, such as `host` or `disk`, of which every rank holds its own part. The
leader saves none of this. It learns it all from the workers when they connect.

    cluster.py             the table of all groups and workers
    group.py               `Group`: one group's workers and pools. Start here.
    worker_session.py      what one worker has told the leader
    pool.py                which blocks of a pool are valid
    unconfirmed_labels.py  the disk blocks that only some ranks have
    sharing.py             whether one group may take blocks from another
    reachability.py        whether its workers can reach the other's data ports
    resplit.py             which bytes each rank pulls, where the ranks hold different ones
    stripes.py             which ranks keep one copy of replicated KV between them
"""
