"""Times the export of a narrow DeepSeek V4 beside torch.onnx.export, each in a new process.

    python -m tools.measure_export --depth 3 --depth 43

Imports and building the model are not timed. Ours includes its checks; stock runs none.
"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import typer


def timed(exporter: str, depth: int) -> tuple[float, float, float]:
    """Return the export's seconds on the clock and of CPU, and the CPU seconds to open its file."""
    import torch

    from mhc_export import export
    from mhc_export.runtimes import Backend, open_runner
    from testkit import tiny_hf

    # Stock transformers can be traced only with this form of the experts.
    settings = {"experts_implementation": "batched_mm"} if exporter == "stock" else {}
    model = tiny_hf.deepseek_v4(depth, use_cache=False, **settings)
    inputs = dict(zip(("input_ids", "attention_mask"), tiny_hf.tokens(3, 19), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        wall, cpu = time.perf_counter(), time.process_time()
        if exporter == "stock":
            dynamic = {name: [torch.export.Dim.DYNAMIC] * 2 for name in inputs}
            torch.onnx.export(model, (), path, kwargs=inputs, dynamic_shapes=dynamic, verbose=False)
        else:
            export(model, inputs, path)
        wall, exported = time.perf_counter() - wall, time.process_time()
        open_runner(path, Backend.PORTABLE, threads=1)
        return wall, exported - cpu, time.process_time() - exported


def main(depth: list[int] = (3, 43), exporter: list[str] = ("ours", "stock")) -> None:
    """Print one row for each depth and exporter."""
    print("layers  exporter   wall s    CPU s  CPU s a layer  session CPU s")
    for layers in depth:
        for name in exporter:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                wall, cpu, session = pool.submit(timed, name, layers).result()
            times = f"{wall:8.1f} {cpu:8.1f} {cpu / layers:14.2f} {session:14.2f}"
            print(f"{layers:6}  {name:8} {times}", flush=True)


if __name__ == "__main__":
    typer.run(main)
