"""Programs that use real TensorRT parts, each in a process of its own, and print what they saw.

Registries are global, and TensorRT-RTX aborts once it has made a user's plugin.
"""

import ctypes
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from mhc_export.codegen.libraries import specs_in
from mhc_export.onnx import nodes, storage
from mhc_export.tensorrt import bindings, graph, network, plugins


def _description(trt, plugin):
    return (
        plugin and plugin.get_capability_interface(trt.PluginCapabilityType.BUILD).metadata_string
    )


def _created(trt, spec, phase="BUILD"):
    creator = trt.get_plugin_registry().get_creator(spec.op.name, "1", spec.size.namespace)
    if creator is None:
        return None
    arrays, fields = [], []
    for field in creator.field_names:
        dtype = np.int32 if field.type == trt.PluginFieldType.INT32 else np.float32
        arrays.append(np.array([spec.attributes[field.name]], dtype))
        fields.append(trt.PluginField(field.name, arrays[-1], field.type))
    collection = trt.PluginFieldCollection(fields)
    plugin = creator.create_plugin("layer", collection, getattr(trt.TensorRTPhase, phase))
    return _description(trt, plugin)


def lean(route, *pairs):
    """Loads each library, then makes a plugin for each node of each model."""
    import tensorrt_lean_bindings as trt

    for library in pairs[::2]:
        if route == "dynamic":
            plugins.load(trt.get_plugin_registry(), Path(library), int(trt.__version__[:2]))
        elif route == "opened":
            ctypes.CDLL(library)
    return [_created(trt, spec) for model in pairs[1::2] for spec in specs_in(Path(model))]


def loaded(library, model):
    """Makes a plugin as an engine does while it is loaded. Also gives the logger's errors."""
    import tensorrt_lean_bindings as trt

    with tempfile.TemporaryFile("w+") as errors:
        os.dup2(errors.fileno(), 2)
        trt.get_plugin_registry().load_library(library)
        plugin = _created(trt, specs_in(Path(model))[0], "RUNTIME")
        errors.seek(0)
        return plugin, errors.read()


def parser_fields(library, model):
    """Describes the first plugin, made by our creator from what the parser finds in a copy."""
    rtx = bindings.installed(bindings.Edition.RTX)
    copy, trt, seen = Path(model), rtx.trt, []
    spec = nodes.spec_of(next(nodes.mhc_nodes(graph.load(copy))))
    owner = trt.Builder(rtx.logger)
    owner.get_plugin_registry().load_library(library)
    ours = owner.get_plugin_registry().get_creator(spec.op.name, "1", spec.size.namespace)

    class Forwarding(trt.IPluginCreatorV3One):
        def __init__(self):
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version = ours.name, ours.plugin_version
            self.plugin_namespace = ours.plugin_namespace
            self.field_names = trt.PluginFieldCollection(list(ours.field_names))

        def create_plugin(self, name, fields, phase):
            seen.append(_description(trt, ours.create_plugin(name, fields, phase)))
            print(json.dumps(seen), flush=True)
            os._exit(0)

    forwarding = Forwarding()
    trt.get_plugin_registry().register_creator(forwarding, spec.size.namespace)
    network.Network(rtx, storage.load(copy), copy, None)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
