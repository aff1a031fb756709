"""Plays a trace of requests against the cache, to see what a capacity is worth."""
