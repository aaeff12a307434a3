"""Contexts that change torch and einx while a model is traced. `tracing.py` enters them all."""
