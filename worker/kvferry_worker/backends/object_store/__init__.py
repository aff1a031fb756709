"""Uploads blocks to an object store such as S3, downloads them, and erases them.

backend.py        the backend itself; start here
bucket.py         the requests to the store, through obstore
object_format.py  the names and bytes of the objects
transfers.py      one upload or download
removal.py        erases all blocks, or one tenant's
watcher.py        tells the leader which batches the store has, and keeps it within its size
"""
