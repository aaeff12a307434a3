"""Runs a compiler on files given by content, and caches what it makes."""

import hashlib
import subprocess

from mhc_export.files import cache_dir
from mhc_export.toolchain import cxx
from mhc_export.toolchain.cache import cache_entry
from testkit.cuda import project


def compiled(name, command, files):
    """The file `name` that `command -o name` makes in a folder that holds `files`."""
    key = hashlib.sha256(repr([cxx.toolchain(), name, command, files]).encode()).hexdigest()[:32]
    result = cache_dir().absolute() / "test-builds" / key / name
    with cache_entry(result) as scratch:
        if not result.exists():
            project.write(files, scratch)
            subprocess.run([*command, "-o", name], cwd=scratch, check=True)
            (scratch / name).replace(result)
    return result
