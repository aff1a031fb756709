"""Computes the size of a KV block from a model's Hugging Face config, for the --model flag.

Start with `shape.read_model`. `equal_layers` sizes most models. `families` lists the caches of
those whose layers differ, and `layer_groups` groups these as vLLM does. `config_keys` finds the
features that make the size unknowable. `config` reads checked values, and `dtypes` the data type.
"""
