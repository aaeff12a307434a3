"""Builds a generated project with CMake, and keeps its library in the cache."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from mhc_export.codegen.plan import Part, Plan
from mhc_export.codegen.render import parts_of, render
from mhc_export.errors import UnavailableError
from mhc_export.progress import log, step
from mhc_export.toolchain.cache import cached, entry_path

_SHOWN_LINES = 40


def library(plan: Plan) -> Path:
    """Return the plan's library from the cache, building it first if it is not there."""
    parts = parts_of(plan)
    return build(plan, parts, render(plan, parts))


def build(plan: Plan, parts: Sequence[Part], project: Mapping[str, bytes]) -> Path:
    """Return the cached library of a rendered project. A failed build raises UnavailableError."""
    toolchains = [part.toolchain() for part in parts]

    def make(draft: Path) -> None:
        description = f"Building {plan.target} kernels for {', '.join(map(str, plan.sizes))}"
        log.info("%s", description)
        source = draft.parent
        for name, content in project.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(content)
        with step(description):
            _cmake(source, {k: v for tools in toolchains for k, v in tools.defines.items()})
        (source / "build" / draft.name).replace(draft)

    return cached(entry_path("kernels", plan.library_file, toolchains, project), make)


def _cmake(source: Path, defines: Mapping[str, str]) -> None:
    import cmake
    import ninja

    program = str(Path(cmake.CMAKE_BIN_DIR, "cmake"))
    defines = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": str(Path(ninja.BIN_DIR, "ninja")),
        **defines,
    }
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    configure = ["-S", ".", "-B", "build", "-G", "Ninja"]
    configure += [f"-D{name}={value}" for name, value in defines.items()]
    for arguments in (configure, ["--build", "build", "--parallel", jobs]):
        result = subprocess.run(
            [program, *arguments],
            cwd=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        log.debug("%s", result.stdout)
        if result.returncode:
            ending = "\n".join(result.stdout.splitlines()[-_SHOWN_LINES:])
            raise UnavailableError(
                f"The kernels did not build:\n{ending}\n"
                "Check the compiler with `mhc-export doctor`; --debug shows its whole output."
            )
