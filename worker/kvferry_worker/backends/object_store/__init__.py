"""Uploads blocks to an object store such as S3, and downloads them.

backend.py        the backend itself
bucket.py         the requests to the store, through obstore
object_format.py  the names and bytes of the objects
transfers.py      one upload or download
watcher.py        tells the leader which batches the store has, and keeps it within its size
"""
