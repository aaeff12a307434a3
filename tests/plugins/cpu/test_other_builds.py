"""The CPU kernels under sanitizers, on an emulated older x86 CPU, and on an emulated Arm CPU."""

import io
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from mhc_export import ops
from mhc_export.codegen import folder
from mhc_export.codegen.build import library
from mhc_export.codegen.plan import Plan
from mhc_export.codegen.render import parts_of, render
from mhc_export.options import Target
from mhc_export.spec import DType, Size
from mhc_export.toolchain.cxx import compiler
from testkit.problems import FAMILIES, Problem, bits, failures

HOST = Path(__file__).with_name("host.cc")
SIZES = (Size(2, 37, DType.FP16), Size(3, 19, DType.FP32), Size(4, 2101, DType.BF16))
WHOLE = Size(3, 1024, DType.FP16)  # whole pairs of vectors, with no code for a remainder
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ARM = "aarch64-linux-gnu"


def _plan(sizes=SIZES):
    return Plan(Target.CPU, sizes, c_abi=True)


def _host(built, scratch, command, *flags):
    folder.write(scratch, render(_plan(), parts_of(_plan())))
    link = [f"-L{built.parent}", "-lmhc_c", f"-Wl,-rpath,{built.parent}"]
    subprocess.run([*command, *flags, "-Iplugins", HOST, *link], cwd=scratch, check=True)
    return scratch / "a.out"


def _check(command, sizes=SIZES, counts=(0, 1, 19)):
    """Runs every family of op, and returns the instruction sets that answered."""
    launches, request = [], b""
    for size in sizes:
        for op in FAMILIES:
            for tokens in counts:
                spec, inputs = Problem(op).make(size, tokens)
                outputs = ops.allocate_outputs(spec.op, inputs)
                lengths = [tensor.nbytes for tensor in (inputs | outputs).values()]
                words = [op, size.namespace, tokens, 2, len(spec.attributes)]
                words += [*spec.attributes.values(), len(inputs), len(lengths), *lengths]
                request += " ".join(map(str, words)).encode() + b"\n"
                request += b"".join(bits(t).numpy().tobytes() for t in inputs.values())
                launches.append((spec, inputs, outputs))
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run(command, input=request, capture_output=True, env=environment)
    assert result.returncode == 0, result.stderr.decode()
    answers, names = io.BytesIO(result.stdout), set()
    for spec, inputs, outputs in launches:
        while name := answers.readline().decode().strip():
            names.add(name)
            for tensor in outputs.values():
                assert answers.readinto(bits(tensor).numpy()) == tensor.nbytes
            assert not failures(spec, inputs, outputs), (name, spec)
    return names


def _require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{', '.join(missing)}: not installed")


def test_the_sanitizers_find_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", " ".join(SANITIZERS))
    sizes = (SIZES[-1], WHOLE)
    host = _host(library(_plan(sizes)), tmp_path, compiler(), *SANITIZERS)
    assert "baseline" in _check([host], sizes)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize(
    ("cpu", "expected"), [("Nehalem", {"baseline"}), ("Haswell", {"baseline", "avx2"})]
)
def test_an_older_cpu_runs_what_it_can_and_refuses_the_rest(tmp_path, cpu, expected):
    _require("qemu-x86_64")
    host = _host(library(_plan()), tmp_path, compiler())
    assert _check(["qemu-x86_64", "-cpu", cpu, host], counts=(2,)) == expected


def test_neon(tmp_path, monkeypatch):
    _require("qemu-aarch64", f"{ARM}-g++")
    toolchain = tmp_path / "arm.cmake"
    toolchain.write_text("set(CMAKE_SYSTEM_NAME Linux)\nset(CMAKE_SYSTEM_PROCESSOR aarch64)\n")
    monkeypatch.setenv("CMAKE_TOOLCHAIN_FILE", str(toolchain))
    monkeypatch.setenv("CXX", f"{ARM}-g++")
    sizes = (*SIZES, WHOLE)
    host = _host(library(_plan(sizes)), tmp_path / "host", compiler())
    command = ["qemu-aarch64", "-L", f"/usr/{ARM}", host]
    assert _check(command, sizes, counts=(0, 19)) == {"baseline", "neon"}
