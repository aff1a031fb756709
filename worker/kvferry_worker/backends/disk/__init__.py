"""The disk backend: a pool in two files, which outlives its worker.

Start with `backend.py`. `pool.py` reads and writes blocks, `volume.py` opens and sizes the two
files, `header.py` says whose they are, and `geometry.py` where a block lies in them. `set_aside.py`
keeps the files of earlier formats, and `removal.py` erases those and single blocks. `storage.py`
presents the files to the worker's inventory. `file.py` and `staging.py` provide direct I/O, and
`watchdog.py` notices a disk that hangs. docs/disk.md describes the format of the files.
"""
