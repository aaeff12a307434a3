"""Reads model files into tensors and modules, and runs none of their code."""
