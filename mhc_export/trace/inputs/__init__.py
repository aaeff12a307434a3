"""Finds a model's inputs and their dynamic axes, and draws valid inputs of any size.

The inputs come from an example call (`examples.py`), from `--input` (`specs.py`) or, failing
both, from the shapes of the weights (`infer.py`).
"""
