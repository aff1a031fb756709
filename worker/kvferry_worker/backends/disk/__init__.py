"""The disk backend: a pool in two files, which outlives its worker.

Start with `backend.py`. `pool.py` reads and writes blocks, `volume.py` opens and sizes the two
files, and `header.py` says whose they are. docs/disk.md describes the format of the files.
"""
