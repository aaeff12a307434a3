"""`--kv-cache` for a model that has no cache of its own, made from its traced graph."""
