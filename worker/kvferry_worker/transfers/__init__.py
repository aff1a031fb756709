"""Runs the leader's copy commands, without knowing how any backend moves its bytes.

Start with `executor.py`, which follows a copy from its command to its report. `validation.py`
checks the command, and `runner.py` picks a backend and runs its plan by priority.
"""
