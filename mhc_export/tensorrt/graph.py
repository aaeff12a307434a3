"""Prepares an exported file for TensorRT's parser, as a graph with no functions.

Given a function and no plugin, the parser silently takes the function, and before 10.7 it always
does. With no function, a missing or wrong library is an error on every version.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from mhc_export.errors import InputError
from mhc_export.files import atomic_file, scratch_dir
from mhc_export.onnx import metadata, nodes, storage
from mhc_export.onnx.metadata import Key
from mhc_export.spec import DOMAIN
from mhc_export.tensorrt.rewrite import rewrite_for_tensorrt

_FORMAT = 1
# ONNX Runtime's TensorRT provider looks for plugins only here. TensorRT's parser ignores domains.
_PLUGIN_DOMAIN = "trt.plugins"


def load(path: Path, portable: bool = False) -> ir.Model:
    """Read a file, leaving its mHC nodes for plugins. If `portable`, their bodies replace them."""
    model = storage.load(path)
    if Key.TENSORRT in model.metadata_props:
        _move_nodes(model, _PLUGIN_DOMAIN, DOMAIN)
    try:
        for node in nodes.mhc_nodes(model):
            nodes.spec_of(node)
            if portable and node.op_identifier() not in model.functions:
                raise InputError("has no function bodies. Give --portable the file from `export`.")
        for key in [key for key in model.functions if key[0] == DOMAIN and not portable]:
            del model.functions[key]
        # The parser's own inlining confuses a function's tensors with outer ones of the same name.
        InlinePass()(model)
        rewrite_for_tensorrt(model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    metadata.write(model, Key.TENSORRT, _FORMAT)
    return model


def write_copy(path: Path, folder: Path) -> Path:
    """Write the prepared graph of the model at `path` for other tools, and return its path.

    The copy goes into `folder`, unless the weights are in a data file. Then it shares that file,
    and lies beside it, as parsers look nowhere else. Large stacks of experts give it a data file of
    its own.
    """
    model = load(path)
    _move_nodes(model, DOMAIN, _PLUGIN_DOMAIN)
    target = (path.parent if storage.data_files(path) else folder) / f"{path.stem}.trt.onnx"
    if target.exists() and Key.TENSORRT not in storage.metadata_of(target):
        raise InputError(
            f"{target}: would be replaced, but mhc-export did not write it. Move it away."
        )
    if _needs_own_data(model):
        storage.save(model, target)
    else:
        with atomic_file(target) as draft:
            ir.save(model, draft, format="protobuf")
    return target


@contextmanager
def parsable(model: ir.Model, path: Path) -> Iterator[Path]:
    """Yield a temporary file for the parser that holds `model`, which was read from `path`."""
    if _needs_own_data(model):
        # The temporary folder is often too small for a model, or lies in memory.
        with scratch_dir(path.parent if os.access(path.parent, os.W_OK) else None) as folder:
            storage.save(model, folder / path.name)
            yield folder / path.name
    else:
        with storage.variant(model, path) as file:
            yield file


def _needs_own_data(model: ir.Model) -> bool:
    """Tell whether the weights that are in no data file yet are too large to store inline."""
    held = (t for t in storage.initializers(model) if not isinstance(t, ir.ExternalTensor))
    return sum(tensor.nbytes for tensor in held) > storage.INLINE_LIMIT


def _move_nodes(model: ir.Model, old: str, new: str) -> None:
    """Move the nodes of one domain into another."""
    if old in model.opset_imports:
        model.opset_imports[new] = model.opset_imports.pop(old)
    for node in model.graph.all_nodes():
        if node.domain == old:
            node.domain = new
