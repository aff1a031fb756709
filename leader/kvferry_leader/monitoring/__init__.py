"""What the leader tells observers: its metrics, where to find the workers', and KV events."""
