"""What only NVIDIA's compiler can tell: that the kernels compile, and to what."""

import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from mhc_export.benchmark.workload import Workload
from mhc_export.cli.app import run
from mhc_export.codegen.cuda_candidates import Tuning
from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import PLUGINS
from mhc_export.onnx import storage
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import OPS, DType, Size, Spec
from mhc_export.tensors import to_numpy, to_torch
from mhc_export.toolchain.gpu import gpu_archs, parse_archs
from mhc_export.toolchain.nvcc import find_nvcc
from mhc_export.tuning.space import H100, Gpu, shapes_for
from testkit import programs
from testkit.cuda import project
from testkit.problems import BOUNDARY, RELEASED, failures

_KERNELS = ["kernels", "-M", "3", "-H", "204", "--target", "cuda"]


@pytest.fixture(scope="module")
def nvcc():
    try:
        return find_nvcc()
    except UnavailableError as error:
        pytest.skip(str(error))


def output_of(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def compile_kernels(nvcc, sizes, arch, folder, source=project.KERNELS, **contents):
    """The bytes that each kernel keeps outside registers, and the PTX."""
    if arch not in nvcc.archs:
        pytest.skip(f"{nvcc.path} is too old for sm_{arch}")
    project.write(project.sources(sizes, **contents), folder)
    flags = ("-cubin", "--keep", f"-arch=sm_{arch}", "--resource-usage", "-Werror=all-warnings")
    said = output_of(nvcc.path, *project.FLAGS, *flags, source, cwd=folder)
    assert "Compiling entry function" in said
    return project.local_bytes(said), (folder / f"{Path(source).stem}.ptx").read_text()


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_released_sizes_stay_in_registers(nvcc, arch, tmp_path):
    local, ptx = compile_kernels(nvcc, RELEASED, arch, tmp_path)
    assert sum("ClusterKernel" in name for name in local) > len(RELEASED)
    assert not {name: count for name, count in local.items() if count}
    assert ("st.async" in ptx) == ("griddepcontrol.wait" in ptx) == (arch >= 90)
    # Such a load counts as constant, so it may be moved above the wait for the previous kernel.
    assert "ld.global.nc" not in ptx


@pytest.mark.parametrize("gpu", [H100, Gpu("A100", 80, 108, 163 * 1024)], ids=lambda gpu: gpu.name)
def test_the_first_candidate_of_each_family_stays_in_registers(nvcc, gpu, tmp_path):
    """`tools/gpu-check --prepare` checks them all."""
    spec = Spec(OPS[BOUNDARY], RELEASED[0])
    firsts = {shape.family: shape for shape in reversed(shapes_for(spec, gpu))}
    tuning = Tuning(tuple((spec, shape) for shape in firsts.values()))
    local, ptx = compile_kernels(
        nvcc, [spec.size], gpu.architecture, tmp_path, project.CANDIDATES, tuning=tuning
    )
    assert list(local.values()) == [0] * (4 if gpu is H100 else 1)
    assert "ld.global.nc" not in ptx


def test_a_generated_boundary_stays_in_registers(nvcc, tmp_path):
    size = RELEASED[0]
    generated = programs.ops_of(programs.sample("each_stream", size.m, size.h))
    local, _ = compile_kernels(nvcc, [size], 90, tmp_path, generated=generated)
    clusters = [n for name, n in local.items() if "ClusterKernel" in name and "Program_" in name]
    assert clusters == [0, 0]


def test_spills_would_be_seen(nvcc, tmp_path):
    local, _ = compile_kernels(nvcc, [Size(16, 8, DType.FP16)], 80, tmp_path)
    assert any(local.values())


def test_instructions_and_fragments_agree_with_cute(nvcc, tmp_path):
    cutlass = metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    source = Path(__file__).with_name("like_nvidia.cu")
    flags = ["-std=c++17", "-cubin", "-arch=sm_90", "--expt-relaxed-constexpr"]
    code = []
    for side in ("OURS", "NVIDIA"):
        includes = [f"-I{PLUGINS}", f"-I{cutlass}", f"-I{Path(project.__file__).parent}"]
        output_of(nvcc.path, *flags, *includes, f"-D{side}", source, "-o", side, cwd=tmp_path)
        sections = ["-x.text.Arithmetic", "-x.text.Exchange", "-x.text.Copies"]
        code.append(re.findall("0x0.*", output_of("readelf", *sections, side, cwd=tmp_path)))
    assert len(code[0]) > 40
    assert code[0] == code[1]


def test_the_library_builds_with_no_gpu_and_also_serves_the_cpu(nvcc, tmp_path):
    assert run([*_KERNELS, "--arch", "sm_90", "--out", str(tmp_path / "out")]) == 0
    library, model = tmp_path / "out/libmhc_ort.so", tmp_path / "model.onnx"
    assert ".nv_fatbin" in output_of("readelf", "--sections", library, cwd=tmp_path)
    assert "libcud" not in output_of("readelf", "--dynamic", library, cwd=tmp_path)

    workload = Workload(BOUNDARY, Size(3, 204, DType.FP32))
    storage.save(workload.onnx(), model)
    (spec,), given = workload.specs, workload.inputs(5)
    results = open_runner(model, Backend.CPU, library).run(
        {name: to_numpy(tensor) for name, tensor in given.items()}
    )
    inputs = {
        slot: workload.get_buffer(f"{slot.value}_0") if slot.is_parameter else given[slot.value]
        for slot in spec.op.inputs
    }
    outputs = dict(zip(spec.op.outputs, map(to_torch, results.values()), strict=True))
    assert not failures(spec, inputs, outputs)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--arch", "sm_75"], 2, "need sm_80 or later"),
        (["--arch", "hopper"], 2, "not of the form sm_90"),
        (["--arch", "sm_999"], 3, "cannot compile for sm_999"),
        ([], 3, "--arch sm_90"),
    ],
)
def test_refusals(nvcc, arguments, status, message, tmp_path, capsys):
    if not arguments and gpu_archs():
        pytest.skip("this machine has a GPU")
    assert run([*_KERNELS, *arguments, "--out", str(tmp_path / "out")]) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_wrong_cudacxx_is_not_replaced_by_another_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDACXX", str(tmp_path / "nvcc"))
    with pytest.raises(UnavailableError, match="Correct CUDACXX"):
        find_nvcc()


def test_architectures_are_sorted_and_lose_their_suffix():
    assert parse_archs(["sm_100f", "sm_90a", "sm_80", "sm_90"]) == (80, 90, 100)
    with pytest.raises(InputError):
        parse_archs(["sm_90;sm_80"])
