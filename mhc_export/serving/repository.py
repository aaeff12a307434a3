"""Writes models into a Triton repository. They appear together or not at all, and replace none."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from mhc_export.codegen import build
from mhc_export.codegen.parts.tensorrt import static_library
from mhc_export.codegen.plan import Plan
from mhc_export.errors import InputError
from mhc_export.files import staging_dir
from mhc_export.onnx import storage
from mhc_export.options import Target
from mhc_export.runtimes import Backend

VERSION = "1"  # the folder, inside a model's own, that holds its file
ONNX_FILE, ENGINE_FILE = "model.onnx", "model.plan"


def new_folder(repository: Path, name: str) -> Path:
    """Return the folder for the model `name`. Raises InputError if that name is bad or taken."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}", name):
        raise InputError(
            f"{name!r} cannot name a model in a URL. Give --name, of letters, digits and _ . -"
        )
    folder = repository / name
    if folder.exists() or folder.is_symlink():
        raise InputError(f"{folder}: exists already. Remove it, or give another --name.")
    return folder


def server_path(repository: Path, served_from: str | None, backend: Backend) -> PurePosixPath:
    """Return the repository's absolute path on the server, by which Triton opens libraries."""
    root = PurePosixPath(repository.resolve() if served_from is None else served_from)
    if not root.is_absolute():
        raise InputError(f"--served-from {served_from!r} is not an absolute path such as /models.")
    if backend is Backend.TENSORRT and ";" in str(root):
        raise InputError(
            f"{root}: Triton splits plugins' paths at ';'. Give another --served-from."
        )
    return root


def start_command(root: PurePosixPath, plugins: str | None) -> str:
    """Return the shell command that serves the repository at `root`, with TensorRT's `plugins`."""
    command = ["tritonserver", f"--model-repository={root}"]
    if plugins:
        command.append(f"--backend-config=tensorrt,plugins={plugins}")
    return shlex.join(command)


@contextmanager
def drafted(repository: Path, configs: Mapping[str, str]) -> Iterator[Path]:
    """Yield a scratch repository that has a folder with each of the named `configs`.

    If the block succeeds, those folders move into `repository`, in the order of `configs`.
    """
    folders = [new_folder(repository, name) for name in configs]
    with staging_dir(folders[-1]) as scratch:
        for name, config in configs.items():
            (scratch / name / VERSION).mkdir(parents=True)
            (scratch / name / "config.pbtxt").write_text(config, "ascii")
        yield scratch
        with ExitStack() as undo:
            for folder in folders:
                (scratch / folder.name).rename(folder)
                undo.callback(folder.rename, scratch / folder.name)
            undo.pop_all()


def add_library(folder: Path, plan: Plan) -> Path:
    """Build the library of `plan`, copy it into a model's `folder`, and return the copy.

    The server only opens TensorRT's plugins, so it gets the build that registers itself.
    """
    built = static_library(plan) if plan.target is Target.TENSORRT else build.library(plan)
    return shutil.copyfile(built, folder / plan.library_file)


def copy_onnx(source: Path, version: Path) -> None:
    """Copy the file `source` and its external data, unchanged, into a model's `version` folder."""
    shutil.copyfile(source, version / ONNX_FILE)
    for data in storage.data_files(source):
        target = version / os.path.relpath(data, source.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data, target)
