"""The wire-level code that the client, the leader and the workers share.

The messages themselves are defined in proto/kvferry/v1. Start with `channels`.

    channels   opens gRPC channels to the leader, with a token and TLS
    tls        the TLS settings, and the checks of their files
    retry      backoff between attempts, for every retry loop
    streams    batching and heartbeats on the long-lived gRPC streams
    status     converts kvferry errors to and from gRPC statuses
    results    converts result messages to the results and errors that callers receive
    encoding   fast paths that read and write protobuf's encoding directly
    chunks     the checksummed pieces in which a read or a write carries its bytes
    upgrades   the header and the error metadata of rolling upgrades
    terms      keeps a worker from obeying an elected leader that has been replaced
    frames     messages with file descriptors, on the Unix socket that engines attach through
"""
