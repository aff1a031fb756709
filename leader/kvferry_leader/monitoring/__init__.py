"""What the leader tells observers: its metrics, where to find the workers', and KV events.

`metrics` has the gauges and counters, `discovery` lists the workers' metrics ports for Prometheus,
and `events` publishes KV events for routers.
"""
