"""What the leader serves on its metrics port: its metrics, and where to find the workers'."""
