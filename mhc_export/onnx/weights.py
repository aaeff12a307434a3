"""How a model's weights are stored in its file."""

from typing import BinaryIO

from onnx_ir.tensor_adapters import TorchTensor

from mhc_export.checkpoint.deferred import pieces

TRANSPOSED = ".T"  # ends the name of a matrix that is stored transposed


def origin(name: str) -> tuple[str, bool]:
    """The model's name for the stored weight `name`, and whether it is stored transposed."""
    return name.removesuffix(TRANSPOSED), name.endswith(TRANSPOSED)


class Weight(TorchTensor):
    """A weight that is written straight from its memory, in pieces if it was merged from many."""

    def tofile(self, file: BinaryIO) -> None:
        """Write the elements in row-major order."""
        for piece in pieces(self.raw):
            TorchTensor(piece).tofile(file)
