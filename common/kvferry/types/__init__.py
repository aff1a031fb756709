"""The values that callers pass to kvferry and receive from it, with their protobuf conversions.

Start with `blocks` for transfers, and with `prompt` and `layers` for the prefix cache.
"""
