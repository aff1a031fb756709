"""The checks and limits that the client, the leader and the worker all apply.

Start with `limits`, which lists every bound. `requests` checks the parts of a request, `arguments`
checks plain Python values, and `ids` builds and inspects arrays of block ids.
"""
