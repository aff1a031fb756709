"""Handoffs, for prefill/decode disaggregation: one engine offers blocks, and another takes them."""
