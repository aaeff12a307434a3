"""The ONNX file format: our ops, their portable bodies, the metadata, and reading and writing.

Nothing here imports torch. `mhc_export.translator` makes such a file from a PyTorch model.
"""
