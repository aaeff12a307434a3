"""Builds and loads TensorRT engines from exported files. Nothing here imports torch."""
