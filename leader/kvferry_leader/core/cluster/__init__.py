"""What the leader knows of the cluster: its groups, their workers, and their pools of blocks.

A group is the workers that together hold one model replica's KV, one worker for each rank. A pool
is a numbered set of blocks, such as `host` or `disk`, of which every rank holds its own part. The
leader saves none of this. It learns it all from the workers when they connect.
"""
