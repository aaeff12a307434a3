"""Settings for serving a model with Triton Inference Server."""
