"""Wraps every private PyTorch API that we use, so that a rename in torch is mended in one place.

Nothing outside this package imports a private module of torch or reads a private attribute of its
objects. tests/torch_internals checks that, and pins the signatures that are relied on.
"""
