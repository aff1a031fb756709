"""The process plumbing that the leader and the worker share.

Start with `lifecycle.run_daemon`, which sets up logging and signals and runs a daemon's event loop.

    settings, credentials, access, text    settings, tokens, TLS files and reading users' files
    private_files                          the user's private folder, and private leaders' files
    lifecycle, descriptors                 start-up, shutdown and the limit on open files
    free_memory                            the memory left on the machine and in the container
    logs, stderr                           logging that never blocks
    monitoring, transfer_metrics           the metrics port and the metrics of transfers
    network, connections                   listening sockets and a thread-per-connection server

None of this is public API.
"""
