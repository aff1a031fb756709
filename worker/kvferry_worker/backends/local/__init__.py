"""The backend for copies between two of this worker's memory pools. See `backend.py`."""
