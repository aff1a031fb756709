"""The backend for `Client.read` and `Client.write`, whose bytes travel through the leader.

See `backend.py`.
"""
