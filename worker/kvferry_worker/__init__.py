"""The worker: one rank of a group. It owns pools, copies blocks, keeps labels and reports.

A worker knows nothing about caching. The leader sends it commands that name pools and block ids,
and it runs them. The subpackages follow a command, and import only from further down this list:

    server.py    starts the process and wires the parts together
    control/     the stream to the leader: receives commands, and sends reports and heartbeats
    attach/      the Unix socket through which engines attach their memory as pools
    transfers/   checks a copy command, picks a backend and runs the copy by priority
    backends/    one interface, with a folder for each way of moving blocks
    copy/        the CPU and CUDA kernels that copy between two regions of memory
    memory/      pools, their labels, and the memory behind them
    model/       computes the size of a block from a model's config, for --model
    threads/     the priority scheduler, and blocking calls off the event loop

Start reading at `transfers/executor.py`, and then `backends/interface.py`.
"""
