"""Checks of exported models and kernels against PyTorch and fp64."""
