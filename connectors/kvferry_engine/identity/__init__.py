"""Digests of the weights that an engine's KV depends on, for use in its keys.

`model_files` finds a model's files, and `weights` digests them once, when the engine starts.
`adapters` names LoRA adapters, and keeps checking their files while the engine runs. Whatever
cannot be identified for certain gets a random name or none, so doubt causes a miss and never a
wrong hit.

These digests are part of stored keys. Changing how one is computed makes every stored block miss.
"""
