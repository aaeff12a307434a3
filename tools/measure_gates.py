"""Times generated ops on the CPU: beside the hand-written boundary, and beside a stock export.

    python -m tools.measure_gates FOLDER

The folder keeps the exported files, so a second run only times them. Each model is three sublayers
that are only an RMSNorm, so that nearly all its time is the hyper-connections'. Each time
is the least of the turns in which the contenders alternate.
"""

import statistics
from itertools import chain
from pathlib import Path

import torch
import typer

import mhc_export
from mhc_export.benchmark import BOUNDARY
from mhc_export.benchmark.timing import interleaved
from mhc_export.benchmark.workload import Workload
from mhc_export.codegen import build
from mhc_export.codegen.libraries import plan_of, specs_in
from mhc_export.failures import quiet
from mhc_export.onnx import storage
from mhc_export.onnx.builder import OPSET
from mhc_export.options import Target
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import DType, Kind, Op, Size
from mhc_export.tensors import to_numpy
from testkit.forms import FORMS, PACKAGES

M, H, DEPTH = 4, 4096, 3
MODELS = FORMS | {name: PACKAGES[name] for name in ("hyper_connections", "hyper_connections mHC")}


def exported(folder: Path, name: str) -> tuple[Path, Path]:
    """Return our file of the model and the stock one, and export those that are missing."""
    ours, stock = folder / f"{name}.onnx", folder / f"{name} stock.onnx"
    model, x = MODELS[name](M, H, DEPTH, torch.nn.RMSNorm), torch.randn(2, 5, H)
    if not ours.exists():
        mhc_export.export(model, x, ours, strict=True)
    if not stock.exists():
        with quiet():
            shapes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
            torch.onnx.export(
                model, (x,), stock, dynamic_shapes=shapes, opset_version=OPSET, verbose=False
            )
    return ours, stock


def main(
    folder: Path,
    tokens: list[int] = (1, 16, 256),
    seconds: float = 0.15,
    threads: int = 2,
    time: bool = True,
) -> None:
    """Export and build what the folder lacks, and then print both comparisons."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: exported(folder, name) for name in MODELS}
    specs = {name: specs_in(ours) for name, (ours, _) in files.items()}
    size = Size(M, H, DType.FP32)
    programs = {name: found[0].op.program for name, found in specs.items()}
    workloads = {BOUNDARY: Workload(BOUNDARY, size)} | {
        name: Workload(Op(Kind.POST_PRE, norm=True, program=program), size)
        for name, program in programs.items()
    }
    library = build.library(plan_of(chain(*specs.values()), Target.CPU))
    if not time:
        return

    boundaries = {}
    for name, workload in workloads.items():
        storage.save(workload.onnx(), folder / f"{name} boundary.onnx")
        boundaries[name] = open_runner(
            folder / f"{name} boundary.onnx", Backend.CPU, library, threads
        )
    print("A generated boundary's time over the hand-written one's, at T =", *tokens)
    ratios = {name: [] for name in programs}
    for count in tokens:
        feeds = {name: to_numpy(t) for name, t in workloads[BOUNDARY].inputs(count).items()}
        times = interleaved({name: one.prepare(feeds) for name, one in boundaries.items()}, seconds)
        for name, row in ratios.items():
            row.append(times[name].fastest / times[BOUNDARY].fastest)
    for name, row in ratios.items():
        print(f"{name:24} {programs[name].rows:3} rows", *(f"{ratio:6.2f}" for ratio in row))
    del boundaries

    print("The stock export's time over that of the kernels, and over that of the portable bodies")
    speedups = []
    for name, (ours, stock) in files.items():
        runners = {
            "kernels": open_runner(ours, Backend.CPU, library, threads),
            "portable": open_runner(ours, Backend.PORTABLE, None, threads),
            "stock": open_runner(stock, Backend.PORTABLE, None, threads),
        }
        inputs = {"kernels": ours, "portable": ours, "stock": stock}
        names = {key: storage.load(path).graph.inputs[0].name for key, path in inputs.items()}
        cells = []
        for count in tokens:
            x = torch.randn(1, count, H).numpy()
            times = interleaved({k: r.prepare({names[k]: x}) for k, r in runners.items()}, seconds)
            cells.append(
                [times["stock"].fastest / times[k].fastest for k in ("kernels", "portable")]
            )
        speedups += [kernels for kernels, _ in cells]
        print(f"{name:24}", *(f"{kernels:6.1f} / {portable:4.2f}" for kernels, portable in cells))
    print(f"Geometric mean with the kernels: {statistics.geometric_mean(speedups):.1f}")


if __name__ == "__main__":
    typer.run(main)
