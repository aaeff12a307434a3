"""Writes a mixture of experts as ONNX nodes."""
