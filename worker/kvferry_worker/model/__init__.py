"""Computes the size of a KV block from a model's Hugging Face config, for the --model flag.

Start with `shape.read_model`. `config_keys` finds the features that make the size unknowable.
"""
