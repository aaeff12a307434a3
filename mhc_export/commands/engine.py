"""`engine`: a TensorRT engine from an exported file."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import staging_dir
from mhc_export.onnx import nodes, storage
from mhc_export.progress import log, step
from mhc_export.tensorrt import graph, plugins, profile
from mhc_export.tensorrt.bindings import Edition, for_building
from mhc_export.tensorrt.network import Network
from mhc_export.tensorrt.profile import Span
from mhc_export.toolchain.gpu import gpu_archs, parse_archs


@dataclass(frozen=True)
class EngineReport:
    path: Path
    library: Path | None  # the plugins, which must be loaded before the engine
    edition: Edition  # the only one that can load it
    version: str
    archs: tuple[str, ...]
    plugin_layers: int
    shapes: Mapping[str, Span]
    loaded: bool  # in a fresh process; that is tried only on a GPU that it was built for

    def lines(self) -> list[str]:
        layers = f"{self.plugin_layers} mHC plugin layers" if self.library else "no plugins"
        return [
            f"{self.path}: {self.edition} {self.version} for {' '.join(self.archs)}, with {layers}",
            *([f"{self.library}: its plugins; load them first"] if self.library else []),
            f"Sizes: {_described(self.shapes)}",
            "It loads in a fresh process."
            if self.loaded
            else "Loading it was skipped: this machine has no such GPU.",
        ]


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
    """Build the ONNX file `model` into the engine `out`, with its plugins beside it in `out`.so.

    `shapes` are such as "seq=1:256:4096". A `portable` engine is built from the function bodies,
    and needs no plugins.
    """
    model, out = Path(model), Path(out)
    if portable and (library or tensorrt_include):
        raise InputError("--portable uses no plugins: leave out --library and --tensorrt-include.")
    wanted, targets = profile.parse(shapes), parse_archs(archs)
    onnx = graph.load(model, portable)
    _check_target(out, model)
    try:
        axes = profile.Axes(onnx)
        spans = axes.choose(wanted)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error
    bindings = for_building(portable, targets)
    log.info("Building with %s. Sizes (least:tuned:most): %s", bindings, _described(spans))

    specs = [nodes.spec_of(node) for node in nodes.mhc_nodes(onnx)]
    given, include = (None if path is None else Path(path) for path in (library, tensorrt_include))
    found = plugins.library_for(specs, given, archs, include)
    here, beside = gpu_archs(), out.with_name(f"{out.name}.so")
    loadable = bool(set(targets or here) & set(here))
    with staging_dir(out) as folder:
        draft = folder / out.name
        draft.write_bytes(
            Network(bindings, onnx, model, found).build(axes.shapes(spans), targets, tf32)
        )
        if loadable:
            _load_afresh(draft, found, bindings.edition, out)
        if found:
            shutil.copyfile(found, folder / beside.name).replace(beside)
        draft.replace(out)
    return EngineReport(
        path=out,
        library=beside if found else None,
        edition=bindings.edition,
        version=bindings.trt.__version__,
        archs=tuple(f"sm_{arch}" for arch in targets or here),
        plugin_layers=len(specs),
        shapes=spans,
        loaded=loadable,
    )


def _check_target(out: Path, model: Path) -> None:
    if out.exists() and not out.is_file():
        raise InputError(f"{out}: is not a regular file. Give a file name such as model.engine.")
    if out.resolve() in (path.resolve() for path in (model, *storage.data_files(model))):
        raise InputError(f"{out}: is the model itself. Give another name for the engine.")
    with staging_dir(out):
        pass


def _load_afresh(draft: Path, library: Path | None, edition: Edition, out: Path) -> None:
    command = [sys.executable, "-P", "-m", "mhc_export.tensorrt.loading"]
    command += [str(draft.absolute()), str(library.absolute()) if library else "", edition]
    with step("Loading the engine in a fresh process"):
        result = subprocess.run(command, capture_output=True, errors="replace")
    if result.returncode:
        raise UnavailableError(
            f"{out}: was not written, as a fresh process could not load it "
            f"(exit status {result.returncode}).\n{result.stderr.strip()}"
        )


def _described(spans: Mapping[str, Span]) -> str:
    return " ".join(f"{axis}={span}" for axis, span in spans.items()) or "fixed by the file"
