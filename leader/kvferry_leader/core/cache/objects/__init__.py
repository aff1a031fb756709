"""The object store as a cache's last tier. docs/object-store.md describes it for operators.

Unlike the other tiers, it is shared with other groups and other leaders, so it has no slots and
nothing in it can be pinned. Blocks are uploaded in *batches*, into a *namespace* that stands for
their model and format. The leader never calls the store. It looks keys up in an index in its own
memory, which one worker keeps up to date by listing the namespace.

    tier.py       one cache's use of its object store. Start here.
    namespace.py  which namespace a group uses, and what the leader knows of it
    watching.py   chooses the worker that lists each namespace
    index.py      which keys are in which batches
    source.py     finds blocks for a lookup, and downloads them
    uploader.py   gathers a cache's blocks into batches, and uploads them
    backoff.py    stays away from a store for a while after it has failed
"""
