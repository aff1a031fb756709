"""The leader's gRPC services. A handler decodes a request, calls the driver and encodes the answer.

`transfer_service` is what callers use. The Python client sends nearly all its calls over one
stream, which `client_session` serves. `worker_service` is what workers connect to.
"""
