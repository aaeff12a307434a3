"""Runs `torch.ops.mhc.*` on the generated kernels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from mhc_export import ops, reference
from mhc_export.codegen.build import library
from mhc_export.codegen.plan import Plan, Target
from mhc_export.runtimes.native import AUTO_SCHEDULE, NativeLibrary
from mhc_export.spec import Op, Recipe, Size, Slot, Spec
from mhc_export.tensors import STREAM_DTYPES


def use_kernels(enabled: bool = True) -> None:
    """Make `torch.ops.mhc.*` run on our CPU and CUDA kernels, or on the reference again.

    The first call with each size builds its library, or takes it from the cache. fp64 tensors,
    for which there are no kernels, and gradients are still computed by the reference.
    """
    for device in ("cpu", "cuda"):
        if enabled:
            ops.implementations[device] = _run_op
        else:
            ops.implementations.pop(device, None)


@contextmanager
def kernels_in_use() -> Iterator[None]:
    """`use_kernels` for a block. Like it, this holds for all threads."""
    before = dict(ops.implementations)
    use_kernels()
    try:
        yield
    finally:
        use_kernels(False)
        ops.implementations.update(before)


def run(
    native: NativeLibrary, spec: Spec, inputs: Mapping[Slot, Tensor], schedule: int = AUTO_SCHEDULE
) -> dict[Slot, Tensor]:
    """The op's outputs, computed on torch's threads or current stream. Inputs must fit `spec`."""
    dense = {slot: tensor.resolve_neg().contiguous() for slot, tensor in inputs.items()}
    outputs = ops.allocate_outputs(spec.op, dense)
    addresses = {slot: tensor.data_ptr() for slot, tensor in (dense | outputs).items()}
    residual = dense[Slot.RESIDUAL]
    tokens = residual.numel() // (spec.size.h * (1 if spec.op.equal else spec.size.m))
    if residual.is_cuda:
        with torch.cuda.device(residual.device):
            workspace = residual.new_empty(native.workspace_bytes(spec, tokens), dtype=torch.uint8)
            stream = torch.cuda.current_stream().cuda_stream
            native.launch(
                spec, "cuda", tokens, addresses, schedule, 1, workspace.data_ptr(), stream
            )
    else:
        native.launch(spec, "cpu", tokens, addresses, schedule, torch.get_num_threads())
    return outputs


def _run_op(op: Op, recipe: Recipe, inputs: Mapping[Slot, Tensor]) -> Mapping[Slot, Tensor]:
    residual = inputs[Slot.RESIDUAL]
    if residual.dtype not in STREAM_DTYPES:
        return reference.run(op, recipe, inputs)
    m = reference.stream_count(op, inputs)
    size = Size(m, residual.shape[-1], STREAM_DTYPES[residual.dtype])
    return run(_library(size, residual.device), Spec(op, size, recipe), inputs)


@cache
def _library(size: Size, device: torch.device) -> NativeLibrary:
    target, archs = Target(device.type), []
    if target is Target.CUDA:
        major, minor = torch.cuda.get_device_capability(device)
        archs = [f"sm_{major}{minor}"]
    return NativeLibrary(library(Plan(target, (size,), archs=tuple(archs), c_abi=True)))
