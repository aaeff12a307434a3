"""Loads a built engine. As a program, it takes the arguments of `load_engine`."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from mhc_export.errors import InputError, MhcError
from mhc_export.progress import step
from mhc_export.tensorrt import plugins
from mhc_export.tensorrt.bindings import Bindings, Edition, on_gpu


def load_engine(
    path: Path | str, library: Path | str | None = None, edition: Edition | str = Edition.STANDARD
) -> Any:
    """Load a file from `mhc-export engine`, and return its `ICudaEngine`.

    Args:
        path: The engine.
        library: Its plugins, which `engine` wrote beside it. A portable engine has none.
        edition: The edition that built it, "TensorRT" or "TensorRT-RTX".

    Raises:
        InputError: The engine does not suit this GPU, driver, TensorRT or library.
        UnavailableError: That edition or a GPU is missing.
    """
    path, bindings = Path(path), on_gpu(Edition(edition))
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from error
    return deserialize(bindings, content, Path(library) if library else None, path)


def deserialize(bindings: Bindings, content: Any, library: Path | None, source: Path) -> Any:
    """Return the `ICudaEngine` in the bytes `content`. Errors name `source`."""
    runtime = bindings.trt.Runtime(bindings.logger)  # the engine keeps it alive
    if library:
        plugins.load(runtime.get_plugin_registry(), library, bindings.version.major)
    engine = runtime.deserialize_cuda_engine(content)
    if engine is None:
        raise InputError(
            f"{source}: {bindings} cannot load the engine:{bindings.take_errors()}\n"
            "An engine needs the GPU, the TensorRT and the plugins that it was built with."
        )
    return engine


def fresh_process_problem(engine: Path, library: Path | None, edition: Edition) -> str | None:
    """Load the engine in a new process, and return why that failed, or None if it did not.

    This process would not show it, as it may hold other plugins already.
    """
    command = [sys.executable, "-P", "-m", __name__]
    command += [str(engine.absolute()), str(library.absolute()) if library else "", edition]
    with step("Loading the engine in a fresh process"):
        result = subprocess.run(command, capture_output=True, errors="replace")
    if not result.returncode:
        return None
    status = f"exit status {result.returncode}"
    return f"a fresh process could not load it ({status}).\n{result.stderr.strip()}"


if __name__ == "__main__":
    try:
        load_engine(*sys.argv[1:])
    except MhcError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
