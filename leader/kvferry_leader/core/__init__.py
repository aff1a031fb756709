"""The leader's decisions, as a state machine with no I/O, clock or randomness.

An event and the time go into a method of `leader.Leader`, and a list of `effects` comes out. That
is what lets tests/simulator drive this very code through any order of faults. Imports point down:

    leader.py          routes each event to the parts below
    membership.py      what happens when a worker joins, attaches a pool or is lost
    format_changes.py  when a group gives up its format for a new engine's
    cache/             the prefix cache: lookup, load and store
    handoff/           offers and takes, for prefill/decode disaggregation
    transfers/         runs the copies that callers, the cache and handoffs ask for
    effects.py         what the core asks the driver to do
    cluster/           groups, workers and pools
    free_list.py       a stack of unused numbers, for the tables that are kept in arrays
"""
