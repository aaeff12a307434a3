"""Works out which kernel library an ONNX file needs, and finds and inspects built ones."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mhc_export.codegen.plan import Plan, distinct
from mhc_export.errors import InputError
from mhc_export.options import Target
from mhc_export.spec import OPS, DType, Size, Spec

if TYPE_CHECKING:
    import onnx_ir as ir

_ANY_SIZE = Size(1, 1, DType.FP32)
# For each path that this process has loaded, the files that have been there, by device and inode.
_OPENED: defaultdict[Path, list[tuple[int, int]]] = defaultdict(list)


def plan_for(
    model: Path, target: Target, archs: Sequence[str] = (), tensorrt_include: Path | None = None
) -> Plan:
    """Plan the library that the ONNX file at `model` needs. Raises InputError if it needs none."""
    from mhc_export.onnx import provenance, storage

    file = storage.load(model)
    provenance.require_runtime(file, model, target)
    plan = plan_in(file, target, archs=tuple(archs), tensorrt_include=tensorrt_include)
    if plan is None:
        raise InputError(
            f"{model}: holds no mHC op, so it needs no kernels. "
            "`mhc-export inspect` on the original model says why none was captured."
        )
    return plan


def plan_in(model: "ir.Model", target: Target, **options: Any) -> Plan | None:
    """Plan the library that a model needs, if any. `options` are further fields of the `Plan`."""
    from mhc_export.onnx import linear_ops, nodes

    specs = [nodes.spec_of(node) for node in nodes.mhc_nodes(model)]
    linear = next(linear_ops.linear_nodes(model), None) is not None
    if specs:
        return plan_of(specs, target, linear=linear, **options)
    return Plan(target, (_ANY_SIZE,), linear=True, **options) if linear else None


def plan_of(specs: Iterable[Spec], target: Target, **options: Any) -> Plan:
    """Plan the library that runs these ops. `options` are further fields of the `Plan`."""
    specs = list(specs)
    used = {spec.op for spec in specs}
    # Named ops cost no code, so one library serves every model of a size. But TensorRT registers
    # a creator for each op and size, and gets only those in use.
    named = [op for op in OPS.values() if op in used or target is not Target.TENSORRT]
    generated = sorted((op for op in used if op.program), key=lambda op: op.name)
    return Plan(target, distinct(spec.size for spec in specs), (*named, *generated), **options)


def require_ops(library: Path, specs: Iterable[Spec]) -> None:
    """Raise InputError unless the library has each of these ops.

    A session refuses such a pair by itself only if the file calls `MhcMissingKernel`, and otherwise
    runs the slow body. The library is searched and not loaded, since it may be for another machine:
    its table of ops holds each name as a C string.
    """
    content = library.read_bytes()
    names = dict.fromkeys(spec.op.name for spec in specs)
    if missing := [name for name in names if f"{name}\0".encode() not in content]:
        raise InputError(
            f"{library}: has no kernel for {', '.join(missing)}, which the model uses. "
            "Build a library for this model with `mhc-export kernels MODEL.onnx`."
        )


def library_in(given: Path, target: Target) -> Path:
    """Return the library that a user means: the file itself, or the one in a `kernels` folder."""
    library = given / Plan(target, (_ANY_SIZE,)).library_file if given.is_dir() else given
    if not library.is_file():
        raise InputError(
            f"{library}: does not exist. Build it with `mhc-export kernels --target {target}`."
        )
    return library


def library_beside(model: Path) -> Path:
    """Return the path at which `export --target` puts the library of the file `model`."""
    return model.with_name(f"{model.name}.so")


def own_library(model: "ir.Model", path: Path) -> Path | None:
    """Return the library that was exported with the file at `path`, or None if it needs none."""
    from mhc_export.onnx import provenance

    if not ((target := provenance.target_of(model)) and plan_in(model, target)):
        return None
    if not (library := library_beside(path)).is_file():
        raise InputError(f"{library}: is missing. Copy it with the model, or export again.")
    return library


def loader_name(library: Path) -> str:
    """Return a path under which the system loads the file that is at `library` now.

    The loader keeps a library for good under the text of its path, even after the file has been
    replaced. So each file gets a spelling of its own, with as many "./" as it takes.
    """
    found, earlier = library.stat(), _OPENED[library.absolute()]
    if (identity := (found.st_dev, found.st_ino)) not in earlier:
        earlier.append(identity)
    return f"{library.parent.absolute()}/{'./' * (earlier.index(identity) + 1)}{library.name}"


def specs_in(model: Path) -> list[Spec]:
    """List the mHC ops of an ONNX file."""
    from mhc_export.onnx import nodes, storage

    return [nodes.spec_of(node) for node in nodes.mhc_nodes(storage.load(model))]


def ask_library(path: Path, function: str, runtime: str, remedy: str) -> int:
    """Call an entry point that only our libraries for `runtime` have, and return its result."""
    try:
        return getattr(ctypes.CDLL(loader_name(path)), function)()
    except (OSError, AttributeError) as error:
        raise InputError(
            f"{path}: is not an mHC library for {runtime} ({error}). {remedy}"
        ) from error
