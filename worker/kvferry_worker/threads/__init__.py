"""The worker's threads, which keep slow work off the event loop.

`scheduler.py` runs chunks of copies by priority. `spawn.py` gives one blocking call its own thread.
"""
