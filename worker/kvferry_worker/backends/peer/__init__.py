"""Blocks between groups; proto/kvferry/v1/peer.proto describes the exchange."""
