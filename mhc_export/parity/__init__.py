"""Checks exported models and kernels against PyTorch and fp64.

- For one mHC op, `site_checks` runs it on the inputs of `cases`, and `bounds` judges it.
- For a whole file, `size_plan` chooses the sizes, `sweep` runs them, and `whole` gives the verdict.
  At each size a `comparison` runs the file (`running`) and has the `oracle` judge it. `beside`
  checks 16-bit CPU kernels apart from the rest, and `culprit` finds where a failure starts.
- For the file's weights, `stored_weights` compares each with the model's.
"""
