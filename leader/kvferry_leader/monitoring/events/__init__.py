"""Publishes the core's KV events over ZeroMQ, in vLLM's format. docs/routers.md is the manual.

Only this package needs the `events` extra, and it is imported only with --kv-events.

    publisher.py    `Publisher`: gives each group a channel, and runs the channels. Start here.
    channel.py      one group's two sockets, and the numbering of its batches
    replay.py       answers subscribers that have missed batches
    wire.py         encodes the core's events as vLLM does
    ports.py        which group has which ports
    token_saver.py  keeps a group's tokens in a file, and gives them back to the next leader
    token_file.py   the format of that file
    folder.py       the folder of such files, and the thread that does its I/O
"""
