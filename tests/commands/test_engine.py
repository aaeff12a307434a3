"""`mhc-export engine`, on TensorRT-RTX's real parser and builder."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

import mhc_export
from mhc_export.cli.app import run
from mhc_export.codegen.libraries import specs_in
from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx import nodes, storage
from mhc_export.spec import OPS, DType, Size, Spec
from mhc_export.tensorrt import bindings, build_progress, graph, plugins, timings
from mhc_export.tensorrt.bindings import Edition
from mhc_export.tensorrt.network import Network
from mhc_export.tensorrt.profile import parse
from mhc_export.toolchain.tensorrt_headers import Version
from testkit import programs
from testkit.problems import FAMILIES
from tests import shared_files
from tests import tensorrt_needs as needs
from tests.tensorrt_models import exported, with_data_file, written

SCATTERS = """(float[6, 4] data, int64[n, 4] at, int64[n, 1] rows, float[n, 4] new)
    => (float[6, 4] out) {
    added = ScatterElements <reduction = "add"> (data, at, new)
    largest = ScatterND <reduction = "max"> (added, rows, new)
    out = ScatterND <reduction = "none"> (largest, rows, new) }"""


@pytest.fixture(autouse=True)
def rtx(monkeypatch):
    """As on a machine with no GPU."""
    for module in ("tensorrt.bindings", "toolchain.gpu"):
        monkeypatch.setattr(f"mhc_export.{module}.gpu_archs", lambda: ())
    return needs.rtx()


def portable(model, out, **options):
    return mhc_export.engine(model, out, portable=True, **{"archs": [needs.ARCH]} | options)


def test_the_command_builds_from_another_folder_and_imports_no_torch(tmp_path):
    model = with_data_file(tmp_path / "models" / "big.onnx")
    program = "import sys; from mhc_export.cli.app import run; "
    program += "sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = ["engine", "models/big.onnx", "--out", "big.engine", "--portable", "--json"]
    arguments += ["--arch", needs.ARCH, "--shape", "seq=1:16:64"]
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["shapes"] == {"batch": [1, 1, 8], "seq": [1, 16, 64]}
    assert "batch=1:1:8 seq=1:16:64" in result.stderr
    assert (report["library"], report["plugin_layers"]) == (None, 0)
    assert (tmp_path / "big.engine").stat().st_size > storage.weight_bytes(storage.load(model))
    assert len(list(model.parent.iterdir())) == len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("family", shared_files.FAMILIES)
def test_each_family_builds_with_a_cache(family, tmp_path, caplog):
    pytest.importorskip("transformers")
    report = portable(shared_files.family_with_cache(family), tmp_path / "m.engine")
    assert "past" in report.shapes
    assert report.path.stat().st_size and not report.loaded
    assert "not self-consistent" not in caplog.text


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_of_bodies_builds(name, tmp_path):
    dtype = list(DType)[FAMILIES.index(name) % len(DType)]
    storage.save(nodes.site_model(Spec(OPS[name], Size(3, 10, dtype))), tmp_path / "site.onnx")
    assert portable(tmp_path / "site.onnx", tmp_path / "site.engine").path.stat().st_size


@pytest.mark.parametrize("name", ["each_stream", "functions"])
def test_generated_bodies_build(name, tmp_path):
    op = programs.ops_of(programs.sample(name, 3, 10))[0]
    storage.save(nodes.site_model(Spec(op, Size(3, 10, DType.BF16))), tmp_path / "site.onnx")
    assert portable(tmp_path / "site.onnx", tmp_path / "site.engine").path.stat().st_size


def test_scatters_build_only_once_they_are_rewritten(rtx, tmp_path):
    path = written(tmp_path / "scatters.onnx", SCATTERS)
    with pytest.raises(InputError, match="ScatterElements"):
        Network(rtx, storage.load(path), path, None)
    assert portable(path, tmp_path / "out.engine", archs=["sm_86", "sm_89"]).path.stat().st_size


def test_a_node_that_the_parser_rejects_is_named_and_the_old_engine_stays(tmp_path):
    text = "(float[3, 3] x) => (float y) { [the_determinant] y = Det (x) }"
    (tmp_path / "out.engine").write_text("earlier")
    with pytest.raises(InputError, match=r"det\.onnx: .*\n.*'the_determinant' \(Det\)"):
        portable(written(tmp_path / "det.onnx", text), tmp_path / "out.engine")
    assert (tmp_path / "out.engine").read_text() == "earlier"


def test_the_builders_own_error_is_shown(tmp_path):
    text = """(float[n] x) => (float[2, 2] y) {
        shape = Constant <value_ints = [2, 2]> ()
        [squaring] y = Reshape (x, shape) }"""
    with pytest.raises(InputError, match=r"(?s)could not build it.*squaring.*--shape"):
        portable(written(tmp_path / "m.onnx", text), tmp_path / "out.engine", shapes=["n=5:7"])


def test_tensors_of_2_to_the_31_are_refused_early_on_the_versions_that_fail(
    rtx, tmp_path, monkeypatch
):
    text = "(float[batch, seq, 129280] x) => (float[batch, seq, 129280] y) { y = Neg (x) }"
    path = written(tmp_path / "m.onnx", text)
    network = Network(rtx, graph.load(path), path, None)
    network._bindings = replace(rtx, edition=Edition.STANDARD)
    monkeypatch.setattr(bindings.Bindings, "version", Version(10, 9))
    with pytest.raises(InputError, match=r"\[8, 4096, 129280\] has 2³¹.*from 10\.10.*--shape"):
        network.build(parse(["batch=1:8", "seq=1:256:4096"]))
    network._check_volumes({"batch": 8, "seq": 2076}, "")
    monkeypatch.setattr(bindings.Bindings, "version", Version(10, 10))
    network._check_volumes({"batch": 8, "seq": 4096}, "")


def test_weights_that_cannot_fit_the_gpu_are_refused_before_a_build(tmp_path, monkeypatch):
    half = storage.weight_bytes(storage.load(exported())) // 2
    monkeypatch.setattr("mhc_export.toolchain.gpu.largest_memory", lambda archs: half)
    monkeypatch.delattr(Network, "__init__")
    with pytest.raises(InputError, match=r"plain\.onnx: has .*package --stages 3"):
        portable(exported(), tmp_path / "out.engine")


def test_a_driver_too_old_for_nvcc_is_refused_before_the_plugins_are_built(monkeypatch):
    needs.plugin_tools()
    monkeypatch.setattr("mhc_export.toolchain.gpu.driver_version", lambda: (11, 8))
    with pytest.raises(UnavailableError, match=r"supports CUDA 11\.8 at most.*older nvcc"):
        plugins.library_for(specs_in(exported()), None)


def test_function_bodies_that_the_parser_takes_for_plugins_are_an_error(rtx):
    with pytest.raises(InputError, match="3 of 3 mHC nodes did not become plugin layers"):
        Network(rtx, storage.load(exported()), exported(), None)


def test_the_copy_does_not_parse_without_the_library(rtx):
    with pytest.raises(InputError, match=r"\(MhcPre\w+\): .*Plugin not found"):
        Network(rtx, graph.load(exported()), exported(), None)


@pytest.mark.parametrize(
    "options, status, cause",
    [
        ([], 3, "--portable"),
        (["--portable"], 3, "--arch sm_89"),
        (["--portable", "--arch", "sm_90"], 3, "cannot build for sm_90"),
        (["--portable", "--arch", "ada"], 2, "sm_90"),
        (["--portable", "--library", "x.so"], 2, "uses no plugins"),
        (["--shape", "length=3"], 2, "batch, seq"),
        (["--shape", "seq=0:4"], 2, "1 or more"),
    ],
)
def test_refusals(options, status, cause, tmp_path, capsys):
    assert run(["engine", str(exported()), "--out", str(tmp_path / "e"), *options]) == status
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_model_is_never_replaced(tmp_path):
    model = with_data_file(tmp_path / "m.onnx")
    for out in (model, *storage.data_files(model)):
        with pytest.raises(InputError, match="is an input of this command"):
            portable(model, out)
    assert portable(model, tmp_path).path == tmp_path / "m.engine"


def test_progress_is_shown_and_an_interrupt_stops_the_build(tmp_path, monkeypatch):
    shown = []

    @contextmanager
    def step(description, total=None):
        shown.append(description)
        yield lambda amount: signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(build_progress, "step", step)
    with pytest.raises(KeyboardInterrupt):
        portable(exported(), tmp_path / "out.engine")
    assert len(shown) > 1 and not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_engine_that_a_fresh_process_cannot_load_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("mhc_export.toolchain.gpu.gpu_archs", lambda: (89,))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UnavailableError, match=r"(?s)could not load it.*needs an NVIDIA GPU"):
        portable(written(tmp_path / "m.onnx", SCATTERS), tmp_path / "out.engine")
    assert not (tmp_path / "out.engine").exists()


@pytest.mark.parametrize(
    "portable, archs, edition",
    [
        (False, (), Edition.STANDARD),
        (False, (80, 90), Edition.STANDARD),
        (False, (89,), None),
        (True, (), Edition.STANDARD),
        (True, (90,), Edition.STANDARD),
        (True, (89,), Edition.RTX),
    ],
)
def test_which_edition_builds_beside_a_gpu(portable, archs, edition, monkeypatch):
    monkeypatch.setattr(bindings, "gpu_archs", lambda: (90,))
    monkeypatch.setattr(bindings, "installed", lambda edition: edition)
    if edition:
        assert bindings.for_building(portable, archs) is edition
    else:
        with pytest.raises(UnavailableError, match="only for this machine's GPU, sm_90"):
            bindings.for_building(portable, archs)


def test_timings_are_kept_and_damaged_ones_dropped(rtx, tmp_path, monkeypatch):
    """TensorRT-RTX keeps no timings, so a stand-in has the part of the configuration."""

    class Cache(bytearray):
        def serialize(self):
            return self

    class Config:
        def create_timing_cache(self, content):
            return None if content == b"damaged" else Cache(content)

        def set_timing_cache(self, cache, ignore_mismatch):
            self.cache = cache
            return True

        def get_timing_cache(self):
            return self.cache

    def build():
        with timings.timing_cache(replace(rtx, edition=Edition.STANDARD), config := Config()):
            config.cache += b"t"
        return config.cache

    assert all(hasattr(rtx.trt.IBuilderConfig, name) for name in vars(Config) if "cache" in name)
    monkeypatch.setenv("MHC_EXPORT_CACHE", str(tmp_path))
    assert [build(), build()] == [b"t", b"tt"]
    next(tmp_path.rglob("*.cache")).write_bytes(b"damaged")
    assert build() == b"t"
