"""Loads a built engine. As a program, it takes the arguments of `load_engine`."""

import sys
from pathlib import Path
from typing import Any

from mhc_export.errors import InputError, MhcError
from mhc_export.tensorrt import plugins
from mhc_export.tensorrt.bindings import Bindings, Edition, on_gpu


def load_engine(
    path: Path | str, library: Path | str | None = None, edition: Edition | str = Edition.STANDARD
) -> Any:
    """The `ICudaEngine` in a file from `mhc-export engine`, with its plugins from `library`."""
    path, bindings = Path(path), on_gpu(Edition(edition))
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from error
    return deserialize(bindings, content, Path(library) if library else None, path)


def deserialize(bindings: Bindings, content: Any, library: Path | None, source: Path) -> Any:
    runtime = bindings.trt.Runtime(bindings.logger)  # the engine keeps it alive
    if library:
        plugins.load(runtime.get_plugin_registry(), library, bindings.major)
    engine = runtime.deserialize_cuda_engine(content)
    if engine is None:
        raise InputError(
            f"{source}: {bindings} cannot load the engine:{bindings.take_errors()}\n"
            "An engine needs the GPU, the TensorRT and the plugins that it was built with."
        )
    return engine


if __name__ == "__main__":
    try:
        load_engine(*sys.argv[1:])
    except MhcError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
