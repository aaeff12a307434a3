"""Prepares a model for Triton Inference Server: its stages, batching, cache and configs."""
