"""Checks of exported models and kernels against PyTorch and fp64.

- One mHC op: `site_checks` runs it on the inputs of `cases`, and `bounds` judges it.
- A whole file: `whole` takes sizes from `probes`, and at each a `comparison` runs the file
  (`running`) and has the `oracle` judge it. `beside` sets 16-bit CPU kernels apart.
  `culprit` places a failure.
- Its weights: `stored_weights`.
"""
