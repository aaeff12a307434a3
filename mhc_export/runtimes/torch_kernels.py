"""Runs `torch.ops.mhc.*` on the generated kernels."""

import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import CDLL, c_size_t, c_void_p
from functools import cache

import torch
from torch import Tensor

from mhc_export import ops, reference
from mhc_export.codegen.build import library
from mhc_export.codegen.plan import Plan, Target
from mhc_export.runtimes.native import AUTO_SCHEDULE, NativeLibrary
from mhc_export.spec import Op, Recipe, Size, Slot, Spec
from mhc_export.tensors import STREAM_DTYPES

_FRESH_PAGES_FROM = 4 << 20  # bytes; the allocator keeps smaller blocks for reuse


def use_kernels(enabled: bool = True) -> None:
    """Make `torch.ops.mhc.*` run on our CPU and CUDA kernels, or on the reference again.

    The first call with each size builds its library, or takes it from the cache. fp64 tensors,
    for which there are no kernels, and gradients are still computed by the reference.
    """
    for device in ("cpu", "cuda"):
        if enabled:
            ops.implementations[device] = _prepare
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
    launch = _launcher(native, spec, inputs, inputs[Slot.RESIDUAL].device, schedule)
    return dict(zip(spec.op.outputs, launch([inputs[s] for s in spec.op.inputs]), strict=True))


def _prepare(
    op: Op, recipe: Recipe, like: Mapping[Slot, Tensor], device: torch.device
) -> ops.Launcher:
    residual = like[Slot.RESIDUAL]
    if residual.dtype not in STREAM_DTYPES:
        return ops.prepare_reference(op, recipe)
    m = reference.stream_count(op, like)
    size = Size(m, residual.shape[-1], STREAM_DTYPES[residual.dtype])
    return _launcher(_library(size, device), Spec(op, size, recipe), like, device, AUTO_SCHEDULE)


def _launcher(
    native: NativeLibrary,
    spec: Spec,
    like: Mapping[Slot, Tensor],
    device: torch.device,
    schedule: int,
) -> ops.Launcher:
    results = ops.allocate_outputs(spec.op, {s: t.to("meta") for s, t in like.items()}).values()
    layouts = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in results]
    large = [n for n, tensor in enumerate(results) if tensor.nbytes >= _FRESH_PAGES_FROM]
    tokens = like[Slot.RESIDUAL].numel() // math.prod(spec.shape(Slot.RESIDUAL))
    start, on_gpu = native.launcher(spec, device.type, tokens, schedule), device.type == "cuda"
    workspace_bytes = native.workspace_bytes(spec, tokens) if on_gpu else 0

    def launch(tensors: Sequence[Tensor]) -> list[Tensor]:
        dense = [tensor.resolve_neg().contiguous() for tensor in tensors]
        outputs = [torch.empty_strided(n, s, dtype=dtype, device=device) for n, s, dtype in layouts]
        addresses = [tensor.data_ptr() for tensor in dense + outputs]
        if on_gpu:
            with torch.cuda.device(device):
                workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
                start(addresses, 1, workspace.data_ptr(), torch.cuda.current_stream().cuda_stream)
        else:
            for n in large:
                _ask_for_huge_pages(outputs[n])
            start(addresses, torch.get_num_threads(), 0, 0)
        return outputs

    return launch


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Faulting in a new tensor by 4 KiB pages takes longer than the kernel that fills it."""
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    first, length = c_void_p(tensor.data_ptr() + skipped), c_size_t(tensor.nbytes - skipped)
    CDLL(None).madvise(first, length, mmap.MADV_HUGEPAGE)


@cache
def _library(size: Size, device: torch.device) -> NativeLibrary:
    target, archs = Target(device.type), []
    if target is Target.CUDA:
        major, minor = torch.cuda.get_device_capability(device)
        archs = [f"sm_{major}{minor}"]
    return NativeLibrary(library(Plan(target, (size,), archs=tuple(archs), c_abi=True)))
