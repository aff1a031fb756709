"""The Unix socket through which engines attach their KV-cache memory to the worker as pools.

Start with `server.py`. `engine_memory.py` opens the memory that a request describes, and
`socket_file.py` keeps the socket's file in place.
"""
