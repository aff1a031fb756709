"""The backend for copies between groups. The receiver always pulls, over TCP or NIXL.

Start with `backend.py`, and then `receiver.py` and `sender.py`, which are the two ends of a copy.
The ranks of one group pull each other's stripes in the same way, through `local_port.py`.
proto/kvferry/v1/peer.proto describes the messages that they exchange.
"""
