"""Reads ONNX files safely, and writes them so that an earlier one is whole at every instant."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import note_input, output_file, scratch_dir, scratch_file, staging_dir
from mhc_export.progress import log, step

# Above this many bytes of weights they go to a data file, which is written and read with no copy.
INLINE_LIMIT = 256 << 20
# Shape inference cannot read external tensors, so those that may hold shapes stay in the file.
_SMALL_TENSOR = 1024
_PAGE = 4096
_WORTH_TELLING = 10**9  # bytes


def load(path: Path) -> ir.Model:
    """Read a model. External data is checked to lie whole in its folder, and mapped on use."""
    note_input(path)
    model = _parse(path)
    for tensor in _external_tensors(model):
        data = Path(tensor.path)
        if not data.resolve().is_relative_to(path.parent.resolve()):
            raise InputError(
                f"{path}: the external data {str(tensor.location)!r} lies outside the model's "
                "folder. Put the data itself, not a link, beside the model."
            )
        if not data.is_file() or data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise InputError(
                f"{path}: the external data {data.name!r} is missing or cut short. "
                "Copy it with the model, or export again."
            )
    note_input(*{Path(tensor.path) for tensor in _external_tensors(model)})
    # Quantisers move the functions' constants out too, and onnx-ir would not save those again.
    for function in model.functions.values():
        ir.external_data.load_to_model(ir.Model(function.graph, ir_version=model.ir_version))
    return model


def save(model: ir.Model, path: Path) -> None:
    """Write `model` to `path`, replacing an earlier file only once the new one is whole."""
    with staged(model, path):
        pass


@contextmanager
def staged(model: ir.Model, path: Path) -> Iterator[Path]:
    """Write `model` beside `path` and yield that draft. It becomes `path` if the block succeeds.

    A data file never takes the name of an earlier one, so renaming the model file is the one
    step that switches from old to new. The old data is removed after it.
    """
    path = output_file(path)
    with staging_dir(path) as folder:
        draft = folder / path.name
        data = _unused_data_name(path) if weight_bytes(model) > INLINE_LIMIT else None
        _need_room(path, weight_bytes(model), shutil.disk_usage(folder).free)
        _write(model, draft, data)
        yield draft
        _publish(draft, path, data)


@contextmanager
def variant(model: ir.Model, original: Path) -> Iterator[Path]:
    """Yield a temporary file of a changed `model`, which shares the data of its `original`."""
    folder = original.parent if any(_external_tensors(model)) else None
    if folder and not os.access(folder, os.W_OK):
        with scratch_dir() as scratch:
            save(model, scratch / original.name)
            yield scratch / original.name
        return
    with scratch_file(folder or Path(tempfile.gettempdir()), ".onnx") as file:
        ir.save(model, file)
        yield file


def _publish(draft: Path, path: Path, data: str | None) -> None:
    """Move `draft` and its `data` file into place, and remove whichever data is left unused."""
    old_data = [file for file in data_files(path) if _is_own_data(file, path)]
    new_data = [path.parent / data] if data else []
    for file in new_data:
        file.touch(exist_ok=False)  # fails if something has taken the name meanwhile
    try:
        for file in new_data:
            (draft.parent / file.name).replace(file)
        draft.replace(path)
    finally:
        for file in new_data if draft.exists() else old_data:
            file.unlink(missing_ok=True)


def _need_room(path: Path, size: int, free: int) -> None:
    """Say what a large file will take, and fail now if it cannot fit."""
    if size < _WORTH_TELLING:
        return
    need = f"{size / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB are free"
    if 0 < free < size:  # some file systems report 0 for "unknown"
        raise UnavailableError(f"{path}: needs {need}. Make room, or choose another place.")
    log.info("%s will take %s.", path, need)


def _write(model: ir.Model, path: Path, data: str | None = None) -> None:
    """Write `path` directly, with the weights in the file `data` beside it, or else inline."""
    if data is None and any(_external_tensors(model)):
        model = ir.external_data.load_to_model(model.clone())
    with step("Writing weights", weight_bytes(model)) as advance:
        ir.save(
            model,
            path,
            format="protobuf",
            external_data=data,
            size_threshold_bytes=_SMALL_TENSOR,
            alignment=_PAGE,  # runtimes compute on the mapped file
            align_threshold=0,
            callback=lambda tensor, _: advance(tensor.nbytes),
        )


def weight_bytes(model: ir.Model) -> int:
    """Return the size of all the tensors that `model` stores."""
    return sum(tensor.nbytes for tensor in initializers(model))


def data_files(path: Path) -> list[Path]:
    """Return the external data that the model at `path` names, or nothing if it is unreadable."""
    with suppress(InputError):
        return sorted({path.parent / t.location for t in _external_tensors(_parse(path))})
    return []


def metadata_of(path: Path) -> dict[str, str]:
    """Return the metadata of the model at `path`, or nothing if it is unreadable."""
    with suppress(InputError):
        return dict(_parse(path).metadata_props)
    return {}


def _parse(path: Path) -> ir.Model:
    not_onnx = f"{path}: is not an ONNX model, or is cut short. Export the model again."
    try:
        # With a bare file name, onnx-ir would skip its own checks of external paths.
        model = ir.load(path.absolute(), format="protobuf")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from error
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(not_onnx) from error
    if not model.graph.outputs:
        raise InputError(not_onnx)
    for function in model.functions.values():
        ir.external_data.set_base_dir(function.graph, path.absolute().parent)
    return model


def initializers(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yield the stored tensors of `model`, those of its subgraphs included."""
    for graph in model.graphs():
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    tensors = list(initializers(model))
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            tensors += [
                a.value for a in node.attributes.values() if a.type is ir.AttributeType.TENSOR
            ]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def _unused_data_name(path: Path) -> str:
    plain = f"{path.name}.data"
    if path.exists() or (path.parent / plain).exists():
        return f"{path.name}.{secrets.token_hex(4)}.data"
    return plain


def _is_own_data(file: Path, path: Path) -> bool:
    """Tell whether `file` has a name that `staged` gives. Other data may serve other models."""
    pattern = re.escape(path.name) + r"(\.[0-9a-f]{8})?\.data"
    return file.parent == path.parent and bool(re.fullmatch(pattern, file.name))
