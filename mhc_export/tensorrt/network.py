"""Parses a graph with TensorRT, and builds engines from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx import nodes
from mhc_export.onnx.volumes import Volumes, all_values
from mhc_export.progress import step
from mhc_export.tensorrt import graph, plugins
from mhc_export.tensorrt.bindings import Bindings, Edition
from mhc_export.tensorrt.build_progress import monitored
from mhc_export.tensorrt.profile import EngineAxes, Span
from mhc_export.tensorrt.timings import timing_cache
from mhc_export.toolchain.tensorrt_headers import Version

_SHOWN_NODES = 8
_LARGE_TENSORS = Version(10, 10)  # the first in which most layers take 2³¹ elements or more


class Network:
    """A graph that TensorRT has parsed, in which each mHC node has become a plugin layer.

    `model` comes from `graph.load(path)`.
    """

    def __init__(self, bindings: Bindings, model: ir.Model, path: Path, library: Path | None):
        self._bindings, self._path = bindings, path
        self._axes, self._volumes = EngineAxes(model), Volumes(all_values(model))
        self._check_volumes({}, "Use a later TensorRT.")
        trt, logger = bindings.trt, bindings.logger
        bindings.take_errors()
        if bindings.edition is Edition.STANDARD:
            trt.init_libnvinfer_plugins(logger, "")  # the parser uses them for some standard ops
        self._builder = trt.Builder(logger)
        sites = list(nodes.mhc_nodes(model))
        if library:
            registry = self._builder.get_plugin_registry()
            plugins.load(registry, library, bindings.version.major, map(nodes.spec_of, sites))
        self._network = self._builder.create_network(
            1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )
        self._parser = trt.OnnxParser(self._network, logger)  # it owns the weights
        bindings.take_errors()
        with step("Parsing the graph"), graph.parsable(model, path) as file:
            if not self._parser.parse_from_file(str(file.absolute())):
                raise InputError(self._parser_errors())
        self._require_plugin_layers(sites)

    def build(
        self, spans: Mapping[str, Span], archs: Sequence[int] = (), tf32: bool = False
    ) -> Any:
        """Build an engine for these sizes of the axes, and return it serialised, as a buffer."""
        largest = {axis: span.max for axis, span in spans.items()}
        self._check_volumes(largest, "Lower the sizes of --shape, or use a later TensorRT.")
        trt, config = self._bindings.trt, self._builder.create_builder_config()
        (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if self._bindings.edition is Edition.RTX:
            _set_targets(trt, config, archs)
        if shapes := self._axes.corners(spans):
            profile = self._builder.create_optimization_profile()
            for name, corners in shapes.items():
                profile.set_shape(name, *corners)
            config.add_optimization_profile(profile)
        self._bindings.take_errors()
        with timing_cache(self._bindings, config), monitored(trt, config):
            engine = self._builder.build_serialized_network(self._network, config)
        if engine is None:
            raise InputError(
                f"{self._path}: {self._bindings} could not build it:{self._bindings.take_errors()}"
                "\nIf it ran out of memory or names a size, change --shape. --debug shows its log."
            )
        return engine

    def _check_volumes(self, sizes: Mapping[str, int], remedy: str) -> None:
        bindings = self._bindings
        limited = bindings.edition is Edition.STANDARD and bindings.version < _LARGE_TENSORS
        if limited and (found := self._volumes.too_large(sizes)):
            raise InputError(
                f"{self._path}: {found}, which TensorRT takes only from {_LARGE_TENSORS} on, and "
                f"this is {bindings.version}. {remedy}"
            )

    def _parser_errors(self) -> str:
        errors = map(self._parser.get_error, range(self._parser.num_errors))
        lines = dict.fromkeys(
            f"\n  node {error.node_name()!r} ({error.node_operator()}): {error.desc()}"
            for error in errors
            if error.node_operator()
        )
        causes = "".join(list(lines)[:_SHOWN_NODES]) or self._bindings.take_errors()
        return (
            f"{self._path}: {self._bindings} cannot parse it:{causes}\n"
            "Write that step of the model with other ops, or serve it with ONNX Runtime."
        )

    def _require_plugin_layers(self, sites: Sequence[ir.Node]) -> None:
        layers = map(self._network.get_layer, range(self._network.num_layers))
        names = {layer.name for layer in layers if layer.type.name == "PLUGIN_V3"}
        if missing := [node.name for node in sites if node.name not in names]:
            raise InputError(
                f"{self._path}: {len(missing)} of {len(sites)} mHC nodes did not become plugin "
                f"layers in {self._bindings}, the first being {missing[0]!r}. "
                "--portable builds with no plugins."
            )


def _set_targets(trt: Any, config: Any, archs: Sequence[int]) -> None:
    known = trt.ComputeCapability.__members__
    if unknown := [arch for arch in archs if f"SM{arch}" not in known]:
        offered = sorted(int(name[2:]) for name in known if name.startswith("SM"))
        raise UnavailableError(
            f"{Edition.RTX} cannot build for sm_{unknown[0]}, only for "
            f"{', '.join(f'sm_{arch}' for arch in offered)}. Build with TensorRT on that GPU."
        )
    targets = [known[f"SM{arch}"] for arch in archs] or [known["CURRENT"]]
    config.num_compute_capabilities = len(targets)
    for index, target in enumerate(targets):
        if not config.set_compute_capability(target, index):
            raise UnavailableError(f"{Edition.RTX} refuses to build for {target.name}.")
