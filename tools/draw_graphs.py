"""Draws docs/graphs.png: one sublayer's nodes in a stock ONNX export, beside ours.

python -m tools.draw_graphs
"""

import tempfile
from pathlib import Path

import onnx
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

import mhc_export
from mhc_export.nn import HyperConnection

PICTURE = Path(__file__).parents[1] / "docs" / "graphs.png"
_STANDARD, _OURS = "#e4e7eb", "#9fd8b4"


class Sublayer(nn.Module):
    """A GELU between one PRE and one POST."""

    def __init__(self) -> None:
        super().__init__()
        self.connection = HyperConnection(streams=4, width=32)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.1)

    def forward(self, residual: Tensor) -> Tensor:
        post, comb, x = self.connection(residual)
        return self.connection.mix(nn.functional.gelu(x), residual, post, comb)


def draw(axes: Axes, title: str, path: Path, columns: int, size: float) -> None:
    """One box for each node, in the order of running, and one line for each tensor passed on."""
    nodes = [node for node in onnx.load(path).graph.node if node.op_type != "Constant"]
    made_at: dict[str, tuple[int, int]] = {}
    for index, node in enumerate(nodes):
        row, column = divmod(index, columns)
        place = (columns - 1 - column if row % 2 else column, -row)
        for source in (made_at[name] for name in node.input if name in made_at):
            axes.plot(*zip(source, place, strict=True), color="#8a929c", linewidth=0.6)
        made_at |= dict.fromkeys(node.output, place)
        box = {"boxstyle": "round", "fc": _OURS if node.domain else _STANDARD, "ec": "none"}
        axes.text(*place, node.op_type, size=size, ha="center", va="center", bbox=box)
    axes.set_title(f"{title}: {len(nodes)} nodes")
    axes.margins(0.06)
    axes.axis("off")


def main() -> None:
    model, inputs = Sublayer().eval(), (torch.randn(2, 7, 4, 32),)
    figure = Figure(figsize=(10, 3), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(4, 1))
    with tempfile.TemporaryDirectory() as folder:
        stock, ours = Path(folder, "stock.onnx"), Path(folder, "ours.onnx")
        torch.onnx.export(model, inputs, stock, dynamic_shapes=({0: "batch", 1: "seq"},))
        mhc_export.export(model, inputs, ours)
        draw(left, "torch.onnx.export", stock, columns=14, size=6)
        draw(right, "mhc-export", ours, columns=1, size=11)
    figure.savefig(PICTURE, dpi=130)


if __name__ == "__main__":
    main()
