"""A pool in two files, which outlives its worker. docs/disk.md describes their format."""
