"""The control plane: the worker's stream to the leader. Start with `leader_connection.py`."""
