"""Builds a suite's libraries with nvcc alone, and finds the candidates that must not meet a GPU.

Neither CMake nor ONNX Runtime's headers are needed, and nor is a GPU.
"""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path

from mhc_export.codegen.cuda_candidates import Shape, Tuning
from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import atomic_file, scratch_dir
from mhc_export.spec import Spec
from mhc_export.toolchain.nvcc import find_nvcc
from mhc_export.tuning.space import Gpu
from testkit.cuda import project
from testkit.cuda.emulator.client import CrashError, Device, Emulator
from testkit.problems import Problem, failures
from tools.gpu.suite import Bench, Contents, label

# Why a candidate is left out, by its op's label and its name.
Rejected = dict[str, str]
_MANIFEST = "manifest.json"


def key_of(spec: Spec, shape: Shape) -> str:
    """A candidate's key in `Rejected`."""
    return f"{label(spec)}, {shape.name}"


def build(bench: Bench, libraries: dict[str, Contents], gpu: Gpu, jobs: int) -> Rejected:
    """Build into the bench's folder. Candidates that spill registers are rejected."""
    nvcc = find_nvcc().path
    flags = ["-O2", f"-gencode=arch=compute_{gpu.architecture},code=sm_{gpu.architecture}"]
    flags += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]

    def run(folder: Path, *arguments: str) -> str:
        command = [str(nvcc), *project.FLAGS, *flags, *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise UnavailableError(f"The kernels did not build:\n{result.stderr[-4000:]}")
        return result.stdout + result.stderr

    rejected = {}
    with scratch_dir(bench.folder) as scratch, ThreadPool(jobs) as pool:
        pending = {}
        for name, contents in libraries.items():
            files = _sources(contents)
            project.write(files, scratch / name)
            units = range(1, files[project.CANDIDATES].count(b"MHC_UNIT ==") + 1)
            commands = [("-c", project.KERNELS, *project.INTERFACE)]
            commands += [
                ("-c", project.CANDIDATES, "--resource-usage", f"-DMHC_UNIT={n}", f"-o={n}.o")
                for n in units
            ]
            pending[name] = [pool.apply_async(run, (scratch / name, *c)) for c in commands]
        for name, results in pending.items():
            usage = project.local_bytes("".join(result.get() for result in results[1:]))
            results[0].get()
            for number, offer in enumerate(libraries[name].tuning.offers):
                (count,) = (n for kernel, n in usage.items() if f"Shape{number}E" in kernel)
                if count:
                    rejected[key_of(*offer)] = f"it keeps {count} bytes outside registers"
            objects = sorted(path.name for path in (scratch / name).glob("*.o"))
            runtime = f"-L{nvcc.resolve().parents[1] / 'lib'}"
            run(scratch / name, "-shared", runtime, *objects, "-o", "library.so")
            (scratch / name / "library.so").replace(bench.path_of(name))
    return rejected


def emulate(libraries: dict[str, Contents], gpu: Gpu) -> Iterator[tuple[str, str]]:
    """The candidates that are wrong in the emulator, at their real size, each with its fault."""
    for contents in libraries.values():
        for spec in dict.fromkeys(spec for spec, _ in contents.tuning.offers):
            print(f"emulating {label(spec)}", file=sys.stderr)
            offers = tuple(offer for offer in contents.tuning.offers if offer[0] == spec)
            generated = (spec.op,) if spec.op.program else ()
            emulator = Emulator(spec.size, generated=generated, tuning=Tuning(offers))
            problem = Problem(spec.op).make(spec.size, 11)
            for order, (_, shape) in enumerate(offers):
                device = Device(gpu.architecture, shape.blocks, gpu.shared_bytes, order=order)
                try:
                    if shape.name not in emulator.schedules(spec, device):
                        yield key_of(spec, shape), "it does not fit the GPU"
                    elif wrong := failures(*problem, emulator.run(*problem, shape.name, device)):
                        yield key_of(spec, shape), f"emulated, {wrong[0]}"
                except CrashError as error:
                    yield key_of(spec, shape), f"emulated, {str(error)[:200]}"
            emulator.close()


def record(folder: Path, libraries: dict[str, Contents], gpu: Gpu, rejected: Rejected) -> None:
    """Mark the folder as holding these libraries."""
    content = {"digests": _digests(libraries, gpu), "rejected": rejected}
    with atomic_file(folder / _MANIFEST) as path:
        path.write_text(json.dumps(content, indent=1))


def recorded(folder: Path, libraries: dict[str, Contents], gpu: Gpu) -> Rejected:
    """What `record` was given. Raises InputError unless the folder holds these very libraries."""
    try:
        content = json.loads((folder / _MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: was not made by --prepare: {error}") from error
    if content["digests"] != _digests(libraries, gpu):
        raise InputError(
            f"{folder}: was prepared from other sources, with another --only or for another GPU. "
            "Prepare it again, or leave --prepared out to build here."
        )
    return content["rejected"]


def _sources(contents: Contents) -> dict[str, bytes]:
    return project.sources(contents.sizes, contents.generated, contents.tuning)


def _digests(libraries: dict[str, Contents], gpu: Gpu) -> dict[str, str]:
    return {
        name: hashlib.sha256(repr([gpu.architecture, _sources(contents)]).encode()).hexdigest()
        for name, contents in libraries.items()
    }
