"""Runs copies of blocks on the workers, in the right order, and reports how they ended.

Two things are kept apart here. An *operation* is what a caller waits for: it has a request id, a
deadline and a result. A *copy* is what one group's workers run. A transfer is an operation with one
copy, a load from the cache may have many, and a lookup has none. Small calls that arrive together
are merged: their operations share one copy.

This layer knows nothing of the cache or of handoffs. They start operations, and learn what became
of them from the completions that `TransferManager.advance` yields. Imports point down:

    manager.py        starts operations, and ends them when their copies have ended
    request_table.py  finds operations by request id, which makes retries safe
    admission.py      checks a request, and builds its operation
    merging.py        which calls that arrive together may share one copy
    fencing.py        keeps blocks out of use while a lost worker may still write them
    scheduler.py      moves each copy through its states
    dispatch.py       builds and sends the commands for the workers
    timers.py         each copy's next timeout
    operation.py      `Operation`
    copy.py           `Copy`, with the table of its states
    dependencies.py   which copy must wait for which
"""
