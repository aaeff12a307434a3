"""Runs ONNX Runtime's real CUDA provider with no GPU, over stand-ins for NVIDIA's libraries.

It shows whether a file loads, where each node is placed, and how our adapter is called. With
`emulated_library`, a graph of mHC nodes alone gives real numbers. The provider's own kernels do
not run, so any other graph's results are meaningless, and nothing here says anything about speed.
"""

import ctypes
import importlib.util
import mmap
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from mhc_export.codegen.plan import Plan
from mhc_export.codegen.render import parts_of, render
from mhc_export.errors import UnavailableError
from mhc_export.options import Target
from mhc_export.spec import DOMAIN, OPS
from mhc_export.toolchain import cxx
from testkit.compiling import compiled
from testkit.cuda import project
from testkit.cuda.emulator import build as emulator

ROOT = Path(__file__).parents[2]
VERSIONS = ("installed", "oldest")
_SOURCE = Path(__file__).with_name("stand_in.cc")
_COUNTS = ("kernels", "bytes_to_device", "bytes_to_host", "captures", "replays")
_DRIVER, _CUDNN = "libcuda.so.1", "libcudnn.so.9"


def run(arguments, version="installed", **options):
    """Run Python with these arguments in a process that sees the stand-in GPU."""
    options = {"capture_output": True, "text": True, "cwd": ROOT} | options
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment(version), **options
    )


def environment(version="installed"):
    """The variables of such a process. Raises UnavailableError if that provider is missing."""
    site = _site(version)
    provider = site / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    if not provider.is_file():
        raise UnavailableError(f"{site}: holds no onnxruntime-gpu. Run tools/setup.")
    if _torch_has_cuda():
        raise UnavailableError("This torch is a CUDA build, which needs NVIDIA's real libraries.")
    folders = [str(library.parent) for library in _stand_ins(provider)]
    paths = [str(ROOT), *[str(site)] * (version == "oldest")]
    return os.environ | {"LD_LIBRARY_PATH": ":".join(folders), "PYTHONPATH": ":".join(paths)}


def emulated_library(sizes, generated=()):
    """Our real adapter for ONNX Runtime, with the emulated CUDA kernels and no CPU kernels."""
    plan = Plan(Target.CUDA, tuple(sizes), (*OPS.values(), *generated))
    files = project.sources(plan.sizes, generated) | render(plan, parts_of(plan))
    adapter = [name for name in files if re.match(r"plugins/(onnxruntime|common)/.*\.cc", name)]
    for name in ("linear.cc", "attention.cc"):  # their ops are for the CPU
        adapter.remove(f"plugins/onnxruntime/{name}")
    sources = [*adapter, "generated/op_table.cc", "no_cpu.cc"]
    files["all.cc"] = "".join(f'#include "{name}"\n' for name in sources).encode()
    flags = [*project.FLAGS, "-Ithird_party/onnxruntime", f'-DMHC_DOMAIN="{DOMAIN}"']
    objects = map(str, emulator.kernel_objects(plan.sizes, sanitize=False, generated=generated))
    command = [*cxx.compiler(), *flags, "-shared", "-fPIC", "-Wl,-Bsymbolic", "all.cc", *objects]
    return compiled(plan.library_file, command, files)


def counts():
    """Inside such a process: what the provider has asked of the device so far."""
    import onnxruntime as ort

    runtime = ctypes.CDLL(f"libcudart.so.{ort.cuda_version.partition('.')[0]}")
    runtime.StandInCounts.restype = ctypes.POINTER(ctypes.c_int64 * len(_COUNTS))
    return dict(zip(_COUNTS, runtime.StandInCounts().contents, strict=True))


def _torch_has_cuda():
    package = Path(importlib.util.find_spec("torch").origin).parent
    return (package / "lib/libtorch_cuda.so").exists()


def _site(version):
    if version == "oldest":  # tools/setup installs it apart from the main packages
        return Path(sys.prefix, "apart/onnxruntime")
    return Path(importlib.util.find_spec("onnxruntime").origin).parents[1]


@cache
def _stand_ins(provider):
    """A library for each of NVIDIA's that the provider links, with the symbols that it takes."""
    command = ["readelf", "--wide", "--dynamic", "--dyn-syms", provider]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names = {_DRIVER, _CUDNN, *re.findall(r"\[(lib(?:cu|nv)[^]]+)\]", listing)}
    taken = re.findall(r" UND (_*(?:cu|nv)\w+)(?:@(\S+))?", listing)
    if _CUDNN not in listing:  # later providers look its functions up by name
        taken += [(found, _CUDNN) for found in _strings(provider, rb"cudnn[A-Z]\w+(?=\0)")]
    major = re.search(r"libcudart\.so\.([0-9]+)", listing)[1]
    source = _SOURCE.read_bytes()
    flags = ["-fPIC", "-O1", f"-DRUNTIME_MAJOR={major}", "-c", _SOURCE.name]
    meant = compiled("stand_in.o", [*cxx.compiler(), *flags], {_SOURCE.name: source})
    libraries = []
    for name in sorted(names):
        symbols = {symbol for symbol, owner in taken if (owner or _DRIVER) == name}
        symbols |= {"cuInit"} if name == _DRIVER else set()
        libraries.append(_library(name, sorted(symbols), meant))
    return libraries


def _strings(path, pattern):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return {found.decode() for found in re.findall(pattern, content)}


def _library(name, symbols, meant):
    stubs = "".join(f"__attribute__((weak)) int {symbol}() {{ return 0; }}\n" for symbol in symbols)
    # NVIDIA's libraries, but for the driver, give their symbols their own name as a version.
    own = {_DRIVER: "cu[A-Z]*;", _CUDNN: "cudnn*;"}.get(name, "StandInCounts;")
    listed = " ".join(f"{symbol};" for symbol in symbols)
    script = f"{'' if name == _DRIVER else name} {{ global: {own} {listed} local: *; }};"
    files = {"stubs.c": stubs.encode(), "symbols.map": script.encode()}
    link = ["-shared", "-fPIC", f"-Wl,-soname,{name},--version-script=symbols.map", str(meant)]
    return compiled(name, [*cxx.compiler(), *link, "-x", "c", "stubs.c"], files)
