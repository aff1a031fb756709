"""The leader: takes requests over gRPC, checks them, and sends copy commands to the workers.

A request goes down through these layers once, and its result comes back up once:

    server.py     starts the process
    election.py   competes with standby leaders for a term
    serving.py    serves one term, with a new core
    rpc/          the gRPC services: decode a request, call the driver, encode the answer
    monitoring/   Prometheus metrics, service discovery and KV events
    driver.py     gives events and the time to the core, and performs the core's effects
    core/         makes every decision, as a state machine with no I/O

Beside them, settings.py has the flags, term.py says how long this leader may serve, and
addresses.py works out where others can reach a worker.
"""
