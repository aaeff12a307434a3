"""The ONNX file: its ops, their portable bodies, and the export that writes it."""
