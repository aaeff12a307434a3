"""Runs torch ops on the generated kernels.

The first call of an op with each size and set of attributes comes here. It builds the library and
tells the native adapter of it, which serves the later calls by itself.
"""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_int
from functools import cache, partial

import torch
from torch import Tensor

from mhc_export import ops, reference
from mhc_export.codegen.build import library
from mhc_export.codegen.libraries import plan_of
from mhc_export.codegen.plan import Plan
from mhc_export.options import Target
from mhc_export.runtimes.native import AUTO_SCHEDULE, NativeLibrary
from mhc_export.runtimes.torch_adapter import DispatchTable
from mhc_export.spec import DOMAIN, OPS, Op, Recipe, Size, Slot, Spec
from mhc_export.tensors import STREAM_DTYPES
from mhc_export.torch_internals.dispatch import OpOverload

# The ops again, for compiled graphs: always on the kernels, and with no derivatives.
_ALWAYS = torch.library.Library(f"{DOMAIN}_kernels", "DEF")
_ENABLED = {DOMAIN: c_int(0), _ALWAYS.ns: c_int(1)}  # by namespace; the adapter reads these
_PREPARING = threading.Lock()


def use_kernels(enabled: bool = True) -> None:
    """Run `torch.ops.mhc.*` and `mhc_export.nn` on our CPU and CUDA kernels, in all threads.

    The first call with each size builds its library, or takes it from the cache. Where gradients
    are needed, only POST runs on a kernel. fp64 is always computed by the reference.

    Args:
        enabled: False goes back to the reference.

    Raises:
        UnavailableError: There is no working C++ compiler, or the cache cannot be written.
    """
    if enabled and not ops.kernels:
        with _PREPARING:
            _attach_named_ops()
    ops.kernels = partial(_first_call, DOMAIN) if enabled else None
    _ENABLED[DOMAIN].value = bool(enabled)


@contextmanager
def kernels_in_use() -> Iterator[None]:
    """Turn `use_kernels` on for a block, in all threads."""
    before = bool(ops.kernels)
    use_kernels()
    try:
        yield
    finally:
        use_kernels(before)


@cache
def kernel_overload(op: Op) -> OpOverload:
    """Return a torch op for inference that runs on the kernels, whatever `use_kernels` says."""
    target = ops.define(_ALWAYS, op, partial(_first_call, _ALWAYS.ns))
    _ALWAYS.impl(op.torch_name, torch.library.fallthrough_kernel, "AutogradCPU")
    _ALWAYS.impl(op.torch_name, torch.library.fallthrough_kernel, "AutogradCUDA")
    _table(_ALWAYS.ns, op)
    return target


def prepare(spec: Spec, device: torch.device) -> None:
    """Build the kernels of one use of `kernel_overload` now, so that its first call cannot fail."""
    kernel_overload(spec.op)
    _attached(_ALWAYS.ns, spec, device)


def run(
    native: NativeLibrary, spec: Spec, inputs: Mapping[Slot, Tensor], schedule: int = AUTO_SCHEDULE
) -> dict[Slot, Tensor]:
    """Compute the op's outputs on torch's threads or current stream. Inputs must fit `spec`."""
    dense = {slot: tensor.resolve_neg().contiguous() for slot, tensor in inputs.items()}
    outputs, residual = ops.allocate_outputs(spec.op, dense), dense[Slot.RESIDUAL]
    addresses = {slot: tensor.data_ptr() for slot, tensor in (dense | outputs).items()}
    tokens = residual.numel() // math.prod(spec.shape(Slot.RESIDUAL))
    launch = partial(native.launch, spec, residual.device.type, tokens, addresses, schedule)
    if residual.is_cuda:
        with torch.cuda.device(residual.device):
            workspace = residual.new_empty(native.workspace_bytes(spec, tokens), dtype=torch.uint8)
            launch(workspace=workspace.data_ptr(), stream=torch.cuda.current_stream().cuda_stream)
    else:
        launch(threads=torch.get_num_threads())
    return outputs


def _first_call(
    namespace: str, op: Op, recipe: Recipe, inputs: Mapping[Slot, Tensor]
) -> dict[Slot, Tensor]:
    residual = inputs[Slot.RESIDUAL]
    if residual.dtype not in STREAM_DTYPES or not (residual.is_cpu or residual.is_cuda):
        return reference.run(op, recipe, inputs)
    m = reference.stream_count(op, inputs)
    spec = Spec(op, Size(m, residual.shape[-1], STREAM_DTYPES[residual.dtype]), recipe)
    return run(_attached(namespace, spec, residual.device), spec, inputs)


def _attached(namespace: str, spec: Spec, device: torch.device) -> NativeLibrary:
    with _PREPARING:
        native = _library(_plan(spec, device))
        _table(namespace, spec.op).add(spec, device, native)
    return native


@cache
def _attach_named_ops() -> None:
    """Make every named op's table now: torch's must not change while a thread calls the op."""
    for op in OPS.values():
        _table(DOMAIN, op)


@cache
def _table(namespace: str, op: Op) -> DispatchTable:
    return DispatchTable(f"{namespace}::{op.torch_name}", _ENABLED[namespace])


def _plan(spec: Spec, device: torch.device) -> Plan:
    archs: tuple[str, ...] = ()
    if device.type == "cuda":
        archs = ("sm_{}{}".format(*torch.cuda.get_device_capability(device)),)
    return plan_of([spec], Target(device.type), archs=archs, c_abi=True)


@cache
def _library(plan: Plan) -> NativeLibrary:
    return NativeLibrary(library(plan))
