"""The library that nvcc builds, in TensorRT's real registry and parser."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cmake
import ninja
import pytest

import mhc_export
from mhc_export.codegen.libraries import plan_for, specs_in
from mhc_export.codegen.parts.tensorrt import static_library
from mhc_export.errors import InputError
from mhc_export.onnx import nodes, storage
from mhc_export.options import Target
from mhc_export.parity.cases import DISTINCT_RECIPE
from mhc_export.spec import DType, Size, Spec
from mhc_export.tensorrt import graph, plugins
from mhc_export.toolchain import tensorrt_headers
from mhc_export.toolchain.gpu import gpu_archs
from testkit import programs
from tests import tensorrt_needs as needs
from tests.tensorrt_models import exported

GENERATED = programs.ops_of(programs.sample("eps_outside", 2, 6))[0]
OTHER = Spec(GENERATED, Size(2, 6, DType.FP16), DISTINCT_RECIPE)


def kernels(model, out, **options):
    needs.plugin_tools()
    return mhc_export.kernels(model, out=out, target="tensorrt", archs=[needs.ARCH], **options)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return kernels(exported(), tmp_path_factory.mktemp("plain")).library


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("other") / "other.onnx"
    storage.save(nodes.site_model(OTHER), path)
    return path


@pytest.fixture(scope="module")
def other_library(other_model):
    return kernels(other_model, other_model.parent / "kernels").library


@pytest.fixture
def lean():
    """The lean runtime's file."""
    found = importlib.util.find_spec("tensorrt_lean_libs")
    if not found:
        pytest.skip("TensorRT's lean runtime is not installed")
    name = f"libnvinfer_lean.so.{tensorrt_headers.version_in(needs.include()).major}"
    if not (path := Path(found.origin).with_name(name)).exists():
        pytest.skip("the lean runtime and the headers are of different major versions")
    return path


def client(*arguments, **environment):
    command = [sys.executable, Path(__file__).with_name("registry_client.py"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def described(spec):
    values = "".join(f" {name}={float(value):.9g}" for name, value in spec.attributes.items())
    return f"{spec.op.name} {spec.size.namespace}{values}"


def expected(*models):
    return [described(spec) for model in models for spec in specs_in(model)]


def test_the_registry_makes_a_plugin_for_each_node_of_two_models(
    lean, library, other_library, other_model
):
    found = client("lean", "dynamic", library, exported(), other_library, other_model)
    assert found == expected(exported(), other_model)
    assert len(found) == 4


def test_kernels_also_writes_the_graph_with_no_functions(library):
    copy = library.with_name("plain.trt.onnx")
    assert not storage.load(copy).functions
    assert len(list(nodes.mhc_nodes(graph.load(copy)))) == 3


def test_a_library_for_another_size_has_no_plugin_for_the_model(lean, other_library):
    assert set(client("lean", "dynamic", other_library, exported())) == {None}


def test_the_dynamic_build_does_not_register_itself(lean, library):
    assert set(client("lean", "opened", library, exported())) == {None}


def test_the_documented_static_build_serves_preloading(lean, other_model, tmp_path):
    kernels(other_model, tmp_path, build=False)
    program = Path(cmake.CMAKE_BIN_DIR, "cmake")
    configure = ["-S", ".", "-B", "build", "-DMHC_TRT_STATIC=ON", "-G", "Ninja"]
    configure.append(f"-DCMAKE_MAKE_PROGRAM={Path(ninja.BIN_DIR, 'ninja')}")
    environment = os.environ | {"CUDACXX": str(needs.find_nvcc().path)}
    for arguments in (configure, ["--build", "build"]):
        subprocess.run([program, *arguments], cwd=tmp_path, env=environment, check=True)
    built = tmp_path / "build" / "libmhc_trt.so"
    preload = {"LD_PRELOAD": str(built), "LD_LIBRARY_PATH": str(lean.parent)}
    assert client("lean", "none", built, other_model, **preload) == expected(other_model)


def test_static_libraries_with_the_same_plugins_share_a_process(lean, tmp_path):
    needs.plugin_tools()
    first = static_library(plan_for(exported(), Target.TENSORRT, [needs.ARCH]))
    second = shutil.copyfile(first, tmp_path / "libsecond.so")
    found = client("lean", "opened", first, exported(), second, exported())
    assert found == expected(exported(), exported())


def test_the_parser_passes_every_attribute_to_the_creator(library, other_library, other_model):
    needs.rtx()
    assert (
        client("parser_fields", library, library.with_name("plain.trt.onnx"))
        == expected(exported())[:1]
    )
    copy = graph.write_copy(other_model, other_model.parent)
    assert client("parser_fields", other_library, copy) == expected(other_model)


def test_with_no_driver_an_engines_plugin_is_refused_as_it_is_loaded(lean, library):
    if gpu_archs():
        pytest.skip("this machine has a driver")
    plugin, messages = client("loaded", library, exported())
    assert plugin is None and "driver" in messages


def test_a_library_that_lacks_an_op_is_refused_before_it_is_loaded(library):
    with pytest.raises(InputError, match=f"has no kernel for {GENERATED.name}"):
        plugins.library_for([OTHER], library)


@pytest.fixture
def registry():
    rtx = needs.rtx()
    builder = rtx.trt.Builder(rtx.logger)
    yield builder.get_plugin_registry()


def test_the_wrong_library_is_refused_by_name(registry, library, other_library, tmp_path):
    major, specs = tensorrt_headers.version_in(needs.include()).major, specs_in(exported())
    with pytest.raises(InputError, match=r"has no MhcPre\w+ for M=4 H=32 fp32"):
        plugins.load(registry, other_library, major, specs)
    with pytest.raises(InputError, match=f"headers of TensorRT {major}, and this is TensorRT 99"):
        plugins.load(registry, library, 99, specs)
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(InputError, match=r"text\.so: is not an mHC library"):
        plugins.load(registry, tmp_path / "text.so", major, specs)
    plugins.load(registry, library, major, specs)
