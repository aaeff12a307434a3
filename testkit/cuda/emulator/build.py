"""Compiles the CUDA kernels for the CPU, over the emulator. Results are cached by content."""

from pathlib import Path

from mhc_export.spec import DType, Size
from mhc_export.toolchain.cxx import compiler
from testkit.compiling import compiled
from testkit.cuda import project

HERE = Path(__file__).parent
# Every schedule exists for it, and its last warps and blocks have few columns or none.
SMALL = (Size(4, 328, DType.BF16),)
SANITIZERS = (
    "-fsanitize=address,alignment,bounds,signed-integer-overflow",
    "-fno-sanitize-recover=all",
)
_INTERFACE_HEADERS = ("/launch.h", "/call.h", "/op.h", "/mhc.h")
_KERNEL_HEADERS = ("plugins/kernels/cuda/", "plugins/kernels/gates/", "generated/gate_programs.h")
_FLAGS = ("-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-Iemulator", *project.FLAGS)


def kernel_objects(sizes, sanitize=True, mutate=None, **contents):
    """Objects that define `mhc::cuda::kKernels`. If sanitised, link them with SANITIZERS.

    `mutate` takes the project's files, and returns those that it has put faults into.
    `contents` are further arguments of `project.sources`.
    """
    files = _files(sizes, contents)
    if mutate:
        files |= mutate(files)
    checks = SANITIZERS if sanitize else ()
    has_candidates = b"#include" in files[project.CANDIDATES]
    kernels = [project.KERNELS, project.CANDIDATES] if has_candidates else [project.KERNELS]
    # Builds with more contents serve a few small cases each, so compiling is most of their cost.
    level = "-O0" if contents else "-O1"
    return [
        *(_object(files, source, level, *checks) for source in kernels),
        _object(files, "emulator/hardware.cc", "-O2", *checks),
        _object(files, "emulator/machine.cc", "-O2"),
    ]


def program(sizes, mutate=None, **contents):
    """replay.cc, with the sanitizers."""
    objects = kernel_objects(sizes, mutate=mutate, **contents)
    objects += _interface(sizes, contents, "emulator/replay.cc")
    return _built("replay", [*SANITIZERS, *map(str, objects)], {})


def library(sizes, **contents):
    """A library for `NativeLibrary`, whose CUDA device takes host memory."""
    objects = kernel_objects(sizes, sanitize=False, **contents) + _interface(sizes, contents)
    return _built("libmhc_emulated.so", ["-shared", "-Wl,-Bsymbolic", *map(str, objects)], {})


def _interface(sizes, contents, *more):
    files = _files(sizes, contents)
    return [_object(files, source) for source in (*project.INTERFACE, *more)]


def _files(sizes, contents):
    own = [path for path in HERE.rglob("*") if path.suffix in (".h", ".cc", ".cuh")]
    files = {f"emulator/{path.relative_to(HERE)}": path.read_bytes() for path in sorted(own)}
    return files | project.sources(sizes, **contents)


def _object(files, source, *flags):
    # Only the kernels read the kernels' headers, so the other objects serve every size and fault.
    folders = ("emulator/", *_KERNEL_HEADERS) if source.endswith(".cu") else "emulator/"
    headers = [name for name in files if name.startswith(folders) and not name.endswith(".cc")]
    headers += [name for name in files if name.endswith(_INTERFACE_HEADERS)]
    if source == project.KERNELS:
        headers = [name for name in headers if "/candidates/" not in name]
    inputs = {name: files[name] for name in (source, *headers)}
    return _built("object.o", [*_FLAGS, *flags, "-x", "c++", "-c", source], inputs)


def _built(name, arguments, inputs):
    return compiled(name, [*compiler(), *arguments], inputs)
