"""`diagnose`: whether a model uses its streams. Reading logs and reporting need no torch."""
