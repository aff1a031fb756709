"""The leader: takes requests, checks them, and fans them out to the workers."""
