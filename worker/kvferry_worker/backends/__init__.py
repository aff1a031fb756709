"""Backends: each one moves blocks between some kinds of source and target.

    local/         memory to memory, on the host or a GPU
    disk/          to, from and within the disk pool
    peer/          to and from another worker: of another group, or one that has a stripe
    relay/         to and from a client, through the leader
    object_store/  to and from an object store such as S3

Start with `interface.py`. To add a backend, implement `Backend` in a new folder and list it in
`registry.py`. Backends do not import each other.
"""
