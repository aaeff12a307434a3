"""`engine`: builds a TensorRT engine from an exported file."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import keeping_inputs, note_input, output_file, staging_dir, user_path
from mhc_export.onnx import nodes, provenance, storage
from mhc_export.progress import log
from mhc_export.tensorrt import graph, loading, plugins, profile
from mhc_export.tensorrt.bindings import Edition, for_building
from mhc_export.tensorrt.network import Network
from mhc_export.tensorrt.profile import Span
from mhc_export.toolchain import gpu


@dataclass(frozen=True)
class EngineReport:
    """What `engine` wrote, and what it needs to be loaded."""

    path: Path
    library: Path | None  # the plugins, which must be loaded before the engine
    edition: Edition  # the only one that can load it
    version: str
    archs: tuple[str, ...]
    plugin_layers: int
    shapes: Mapping[str, Span]
    loaded: bool  # whether a fresh process loaded it, which takes a GPU that it was built for

    def lines(self) -> list[str]:
        """Return the report as text."""
        layers = f"{self.plugin_layers} mHC plugin layers" if self.library else "no plugins"
        return [
            f"{self.path}: {self.edition} {self.version} for {' '.join(self.archs)}, with {layers}",
            *([f"{self.library}: its plugins; load them first"] if self.library else []),
            f"Sizes: {_described(self.shapes)}",
            "It loads in a fresh process."
            if self.loaded
            else "Loading it was skipped: this machine has no such GPU.",
        ]


@keeping_inputs()
def engine(
    model: Path | str,
    out: Path | str,
    *,
    shapes: Sequence[str] = (),
    archs: Sequence[str] = (),
    portable: bool = False,
    library: Path | str | None = None,
    tensorrt_include: Path | str | None = None,
    tf32: bool = False,
) -> EngineReport:
    """Build an exported model into a TensorRT engine, with a plugin layer for each mHC op.

    Args:
        model: The ONNX file.
        out: The engine to write, or its folder. The plugins go beside it, with ".so" added.
        shapes: The sizes of axes, such as "seq=1:256:4096". The others get defaults.
        archs: GPU architectures such as "sm_89". By default they are this machine's.
        portable: Build from the ops' function bodies, so that no plugins are needed.
        library: A plugin library, or the folder that `kernels` wrote. By default one is built.
        tensorrt_include: The folder of TensorRT's headers.
        tf32: Let the standard ops' fp32 matrix products round their inputs to TF32.

    Raises:
        InputError: The options, sizes or library do not fit the file, its weights do not fit the
            GPU, or TensorRT refuses it.
        UnavailableError: TensorRT, its headers, nvcc or a GPU is missing, or the driver is too old.
    """
    model = user_path(model)
    if portable and (library or tensorrt_include):
        raise InputError("--portable uses no plugins: leave out --library and --tensorrt-include.")
    wanted, targets = profile.parse(shapes), gpu.parse_archs(archs)
    onnx = graph.load(model, portable)
    provenance.require_runtime(onnx, model, "tensorrt")
    out = output_file(out, model, ".engine")
    try:
        spans = profile.EngineAxes(onnx).choose(wanted)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error
    gpu.require_room(model, [storage.weight_bytes(onnx)], targets)
    bindings = for_building(portable, targets)
    log.info("Building with %s. Sizes (least:tuned:most): %s", bindings, _described(spans))

    specs = [nodes.spec_of(node) for node in nodes.mhc_nodes(onnx)]
    given, include = (user_path(path) if path else None for path in (library, tensorrt_include))
    found = plugins.library_for(specs, given, archs, include)
    beside, loadable = out.with_name(f"{out.name}.so"), gpu.is_here(targets)
    if found and not (beside.exists() and beside.samefile(found)):
        note_input(found)
        output_file(beside)
    with staging_dir(out) as folder:
        draft = folder / out.name
        draft.write_bytes(Network(bindings, onnx, model, found).build(spans, targets, tf32))
        if loadable and (problem := loading.fresh_process_problem(draft, found, bindings.edition)):
            raise UnavailableError(f"{out}: was not written, as {problem}")
        if found:
            shutil.copyfile(found, folder / beside.name).replace(beside)
        draft.replace(out)
    return EngineReport(
        path=out,
        library=beside if found else None,
        edition=bindings.edition,
        version=bindings.trt.__version__,
        archs=tuple(f"sm_{arch}" for arch in targets or gpu.gpu_archs()),
        plugin_layers=len(specs),
        shapes=spans,
        loaded=loadable,
    )


def _described(spans: Mapping[str, Span]) -> str:
    return " ".join(f"{axis}={span}" for axis, span in spans.items()) or "fixed by the file"
