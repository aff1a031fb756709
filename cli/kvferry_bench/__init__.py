"""Benchmarks. Each figure stands beside a baseline that took turns with it in the same run."""
