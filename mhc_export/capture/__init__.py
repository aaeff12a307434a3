"""Finds mHC in an ATen graph by its meaning, and replaces it with `torch.ops.mhc.*`."""
