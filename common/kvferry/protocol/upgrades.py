"""The header and the error metadata that rolling upgrades add to the protocol.

They are not fields, because an older daemon refuses a field that it does not know.
"""

# A worker's header. It lists which of "model_id" and "format" its settings leave to its engines.
FROM_ENGINES_HEADER = "kvferry-from-engines"
# In an error that ends a worker's stream: give up the format, and keep its blocks under this name.
SET_ASIDE_AS = "set_aside_as"
