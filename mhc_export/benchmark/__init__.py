"""Times our kernels beside what users would run without them."""

from enum import StrEnum

BOUNDARY, CHAIN, DEEP = "boundary", "chain", "deep"
OURS = "ours"
LIMIT = "limit"  # in summaries: the slower of the peers "copy" and "fma"


class Peer(StrEnum):
    """What can be timed beside our kernels."""

    STOCK = "stock"  # torch.onnx.export of the same maths, in ONNX Runtime
    PORTABLE = "portable"  # our file with no kernel library
    EAGER = "eager"
    COMPILE = "compile"
    TORCH_OPS = "torch-ops"  # our kernels, through torch.ops.mhc
    MHC_BACKEND = "mhc-backend"  # our kernels, through torch.compile(backend="mhc")
    VLLM = "vllm"  # vLLM's CPU kernels, as torch ops
    COPY = "copy"  # moves as many bytes as the op must
    FMA = "fma"  # does as many multiply-adds as the op must, in registers


class Through(StrEnum):
    """The interface through which our kernels are called; ratios divide by that time."""

    RUNTIME = "runtime"  # ONNX Runtime or TensorRT
    TORCH_OPS = "torch-ops"
    MHC_BACKEND = "mhc-backend"


QUICK_PEERS = (Peer.STOCK, Peer.EAGER, Peer.COPY)
