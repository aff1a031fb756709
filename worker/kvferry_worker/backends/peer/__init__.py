"""The backend for copies between groups. The receiver always pulls, over TCP or NIXL.

Start with `backend.py`, and then `receiver.py` and `sender.py`, which are the two ends of a copy.
proto/kvferry/v1/peer.proto describes the messages that they exchange.
"""
