"""Random traffic whose every byte is checked, for the demo, the load and the chaos run."""
