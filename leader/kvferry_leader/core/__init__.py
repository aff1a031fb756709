"""The leader's decisions, as a state machine with no I/O, clock or randomness.

Events and the time go into `leader.Leader`; `effects` come out.
"""
