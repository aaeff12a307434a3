"""The contract of sizes: which input sizes a file takes. Nothing here imports torch.

`trace/valid_sizes/` decides the contract once, in PyTorch, and the file stores it. The file's
guards, the sizes that are checked, TensorRT's profiles and a server's batches all follow from it.
"""
