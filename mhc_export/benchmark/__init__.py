"""Times our kernels beside what users would run without them."""

from enum import StrEnum

BOUNDARY, CHAIN = "boundary", "chain"
OURS = "ours"


class Peer(StrEnum):
    STOCK = "stock"  # torch.onnx.export of the same maths, in ONNX Runtime
    PORTABLE = "portable"  # our file with no kernel library
    EAGER = "eager"
    COMPILE = "compile"
    TORCH_OPS = "torch-ops"  # our kernels again, through torch.ops.mhc
    COPY = "copy"  # moves as many bytes as the op must
    FMA = "fma"  # does as many multiply-adds as the op must, in registers


QUICK_PEERS = (Peer.STOCK, Peer.EAGER, Peer.COPY)
