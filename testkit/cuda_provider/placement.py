"""Shows whether the CUDA provider loads ONNX files, and what it leaves to the host.

    python -m testkit.cuda_provider.placement [--oldest] [--library LIBRARY] FILE...

With no library, the mHC nodes run as their function bodies.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

SMALL = 64  # elements of a tensor that holds sizes
_CUDA = "CUDAExecutionProvider"


@dataclass
class Placement:
    """What the provider makes of one file."""

    error: str | None = None  # why it does not load
    graph_refusal: str | None = None  # why it cannot be a CUDA graph
    copies: list[str] = field(default_factory=list)  # every copy between host and device
    large_copies: list[str] = field(default_factory=list)  # those that may be more than sizes
    mhc_nodes: int = 0  # that the library runs


def of(files, version="installed", library=None, try_graph=True):
    """Return the `Placement` of each file, from one process over the stand-ins.

    Without `try_graph` each file is opened once, not twice, and `graph_refusal` says so.
    """
    from testkit.cuda_provider import rig

    arguments = ["--inside", *(["--library", library] if library else [])]
    arguments += [] if try_graph else ["--no-graph"]
    result = rig.run(
        ["-m", __spec__.name, *arguments, *(Path(f).resolve() for f in files)], version
    )
    if result.returncode:
        raise RuntimeError(
            f"The provider's process ended with {result.returncode}.\n{result.stderr}"
        )
    return [Placement(**found) for found in json.loads(result.stdout)]


def _place(file, library, try_graph):
    import onnx_ir as ir

    with tempfile.TemporaryDirectory() as folder:
        placed = Path(folder, "placed.onnx")
        if error := _refusal(file, library, {}, placed):
            return Placement(error)
        nodes = list(ir.load(placed).graph.all_nodes())
    copies = [node for node in nodes if node.op_type.startswith("Memcpy")]
    return Placement(
        graph_refusal=_refusal(file, library, {"enable_cuda_graph": "1"})
        if try_graph
        else "not tried",
        copies=[_described(node) for node in copies],
        large_copies=[_described(node) for node in copies if not _is_small(_copied(node))],
        mhc_nodes=sum(node.domain == "mhc" for node in nodes),
    )


def _refusal(file, library, settings, placed=None):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.optimized_model_filepath = str(placed or "")
    if library:
        options.register_custom_ops_library(library)
    try:
        session = ort.InferenceSession(file, options, [(_CUDA, settings)], enable_fallback=False)
    except Exception as error:  # they have no common base
        return str(error)
    return None if _CUDA in session.get_providers() else "the provider did not start"


def _copied(copy):
    """The side of a copy that is the file's own value. The runtime gives the other no shape."""
    return copy.inputs[0] if copy.outputs[0].shape is None else copy.outputs[0]


def _is_small(value):
    if value.shape is not None and value.shape.is_static():
        return math.prod(value.shape) <= SMALL
    node = value.producer()
    if node is None:
        return False
    # Functions that the runtime has inlined leave their values with no shape.
    unknown = value.shape is None and node.op_type not in ("Range", "ConstantOfShape", "Expand")
    sources = [source for source in node.inputs if source is not None]
    return node.op_type in ("Shape", "Size") or (unknown and all(map(_is_small, sources)))


def _described(copy):
    value, producer = _copied(copy), copy.inputs[0].producer()
    source = producer.op_type if producer else "an input"
    users = ", ".join(sorted({use.node.op_type for use in copy.outputs[0].uses()})) or "a subgraph"
    return f"{copy.op_type} of {value.name} {value.dtype} {value.shape}, from {source} to {users}"


def main():
    """Print the placement of the files on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--library")
    parser.add_argument("--oldest", action="store_true", help="use the oldest ONNX Runtime")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--no-graph", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        placed = [_place(file, given.library, not given.no_graph) for file in given.files]
        return json.dump(list(map(asdict, placed)), sys.stdout)
    version = "oldest" if given.oldest else "installed"
    for file, found in zip(given.files, of(given.files, version, given.library), strict=True):
        print(f"{file}: {found.error or 'loads'}")
        if not found.error:
            print(f"  CUDA graph: {found.graph_refusal or 'allowed'}")
        for copy in found.copies:
            print(f"  {'LARGE' if copy in found.large_copies else 'small'} {copy}")


if __name__ == "__main__":
    main()
