"""Translates a captured PyTorch program to an ONNX model. `convert.py` lists the steps."""
