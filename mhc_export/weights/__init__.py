"""Stores a model's weights in its ONNX graph, plain or packed in FP8 or FP4."""
