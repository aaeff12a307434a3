"""Runs a compiler on files given by content, and caches what it makes."""

import subprocess

from mhc_export.toolchain import cxx
from mhc_export.toolchain.cache import cached, entry_path
from testkit.cuda import project


def compiled(name, command, files):
    """The file `name` that `command -o name` makes in a folder that holds `files`."""

    def make(draft):
        project.write(files, draft.parent)
        subprocess.run([*command, "-o", name], cwd=draft.parent, check=True)

    return cached(entry_path("test-builds", name, cxx.toolchain(), name, command, files), make)
