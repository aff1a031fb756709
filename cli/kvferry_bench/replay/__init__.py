"""`kvferry replay`: plays a trace of requests against the prefix cache, to find its hit rate.

`trace` reads the file. `offline` simulates any capacity with the leader's own index and eviction
policy, and `live` plays the trace against a running cluster. `plot` draws the result.
"""
