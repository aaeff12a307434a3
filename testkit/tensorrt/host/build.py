"""Compiles the host, and the plugin library over the emulated kernels. Results are cached."""

from pathlib import Path

from mhc_export.codegen.plan import Plan
from mhc_export.codegen.render import parts_of, render
from mhc_export.options import Target
from mhc_export.spec import DOMAIN_VERSION, OPS
from mhc_export.toolchain import cxx, tensorrt_headers
from mhc_export.toolchain.nvcc import find_nvcc
from testkit.compiling import compiled
from testkit.cuda.emulator import build as emulator

HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-isystem", "third_party/tensorrt", "-Wall", "-Wextra"]
_EMULATED = [*_FLAGS, "-Ino_cuda", *emulator.SANITIZERS]


def emulated_library(sizes, include, generated=()):
    """The named and the `generated` ops, from the sources that `kernels` writes, sanitised."""
    plan = Plan(
        Target.TENSORRT, tuple(sizes), (*OPS.values(), *generated), tensorrt_include=include
    )
    files = _own(include) | render(plan, parts_of(plan))
    files["machine.h"] = (emulator.HERE / "machine.h").read_bytes()
    adapter = [name for name in files if name.startswith(("plugins/tensorrt/", "plugins/common/"))]
    sources = [name for name in adapter if name.endswith(".cc") and "self_register" not in name]
    # One translation unit reads TensorRT's headers once.
    files["all.cc"] = "".join(
        f'#include "{name}"\n' for name in (*sources, "generated/op_table.cc", "emulated_gpu.cc")
    ).encode()
    flags = [*_EMULATED, "-Werror", "-Iplugins", f'-DMHC_PLUGIN_VERSION="{DOMAIN_VERSION}"']
    objects = map(str, emulator.kernel_objects(tuple(sizes), generated=generated))
    command = [*cxx.compiler(), *flags, "-shared", "-fPIC", "all.cc", *objects]
    return compiled("libmhc_trt.so", command, files)


def emulated_host(include):
    """The host for `emulated_library`."""
    return compiled("host", [*cxx.compiler(), *_EMULATED, "host.cc", "-ldl"], _own(include))


def gpu_host(include):
    """The host for a real library, which keeps its tensors on the GPU."""
    nvcc = find_nvcc().path
    flags = [*_FLAGS[:3], "-DHOST_ON_GPU", f"-L{nvcc.parent.parent / 'lib'}"]
    return compiled("host", [str(nvcc), *flags, "host.cc", "-ldl"], _own(include))


def _own(include):
    own = sorted(path for path in HERE.rglob("*") if path.suffix in (".h", ".cc"))
    return {str(path.relative_to(HERE)): path.read_bytes() for path in own} | {
        f"third_party/tensorrt/{path.name}": path.read_bytes()
        for path in tensorrt_headers.files_in(include)
    }
