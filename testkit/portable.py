"""Runs one op's portable body. It is apart from `problems`, which must need no ONNX package."""

from mhc_export.onnx import nodes, storage
from mhc_export.runtimes import Backend, open_runner
from mhc_export.tensors import to_numpy, to_torch


def portable(spec, folder):
    """The function from inputs to outputs that runs the op's portable body."""
    storage.save(nodes.site_model(spec), folder / "site.onnx")
    runner = open_runner(folder / "site.onnx", Backend.PORTABLE, threads=1)

    def run(inputs):
        outputs = runner.run({slot.value: to_numpy(tensor) for slot, tensor in inputs.items()})
        return {slot: to_torch(outputs[slot.value]) for slot in spec.op.outputs}

    return run
