"""Every command on a model whose gates are generated."""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import pytest
import torch
from torch import nn

import mhc_export
from mhc_export import InputError
from mhc_export.onnx import nodes, storage
from mhc_export.runtimes import Backend, open_runner
from testkit import spellings as sp
from testkit.forms import FORMS, PACKAGES
from tests.onnx.running import assert_close, first_output, session

X = torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    """Streams in the batch axis with a norm of each, then a LayerNorm, then static gates."""
    first = PACKAGES["hyper_connections mHC"](4, 24, 2, sinkhorn_iters=4)
    return nn.Sequential(first, FORMS["Original"](4, 24, 1), FORMS["Static"](4, 24, 1)).eval()


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    report = mhc_export.export(model, X, tmp_path_factory.mktemp("file") / "m.onnx", strict=True)
    assert len({site.spec.op.program for site in report.sites} - {None}) == 3
    return report.path


@pytest.fixture(scope="module")
def library(exported):
    return mhc_export.kernels(exported, out=exported.parent / "kernels").library


@pytest.fixture(scope="module")
def named_library(tmp_path_factory):
    return mhc_export.kernels(m=4, h=24, out=tmp_path_factory.mktemp("named")).library


def test_the_kernels_built_from_the_file_alone_are_right(model, exported, library):
    assert mhc_export.verify(model, exported, X, backends=["cpu"], library=library).passed


def test_it_is_timed(exported, library):
    (cell,) = mhc_export.bench(exported, tokens=3, library=library, seconds=0.01, threads=1).cells
    assert len(cell.microseconds) == 2


def test_it_is_packaged(exported, library, tmp_path):
    mhc_export.package(exported, tmp_path / "models")
    (copy,) = (tmp_path / "models").rglob(library.name)
    assert copy.read_bytes() == library.read_bytes()


def test_it_is_diagnosed(model):
    report = mhc_export.diagnose(model, X)
    gated = [site for site in report.sites if "Pre" in site.kind]
    assert len(gated) == 4
    assert all(0 < site.pre_entropy <= 1 and site.from_identity > 0 for site in gated)


def test_a_formula_that_overflows_on_sharp_logits_is_still_checked(tmp_path):
    model = sp.build(4, 24, [sp.Spelling(norm="none", sinkhorn="paper")])
    report = mhc_export.export(model, torch.randn(2, 5, 4, 24), tmp_path / "m.onnx", strict=True)
    assert report.sites[0].spec.op.program


def test_a_library_without_its_ops_is_refused(model, exported, named_library):
    for command in (
        lambda: mhc_export.verify(model, exported, X, backends=["cpu"], library=named_library),
        lambda: mhc_export.bench(exported, library=named_library),
    ):
        with pytest.raises(InputError, match=r"no kernel for MhcPreEqualNorm_[0-9a-f]{16}"):
            command()


def test_a_program_that_is_not_the_named_one_is_refused(exported, tmp_path):
    file = storage.load(exported)
    node = next(nodes.mhc_nodes(file))
    program = nodes.spec_of(node).op.program
    swapped = replace(program, pre=program.post, post=program.pre)
    node.attributes["program"] = ir.AttrInt64s("program", swapped.numbers)
    storage.save(file, tmp_path / "m.onnx")
    with pytest.raises(InputError, match="not the one that the op's name stands for"):
        mhc_export.kernels(tmp_path / "m.onnx", out=tmp_path / "kernels", build=False)


def test_a_plain_session_refuses_a_library_without_its_ops(exported, library, named_library):
    with pytest.raises(Exception, match=r"has no kernel for Mhc\w+_[0-9a-f]{16}"):
        session(exported, named_library)
    assert_close(first_output(session(exported, library), X), first_output(session(exported), X))


def test_a_library_that_was_built_again_is_the_one_that_runs(exported, library, tmp_path):
    feeds = {storage.load(exported).graph.inputs[0].name: X.numpy()}
    path = shutil.copy(library, tmp_path)
    open_runner(exported, Backend.CPU, Path(path)).run(feeds)
    # A library with no entry point, which only loading it can show.
    spoiled = library.read_bytes().replace(b"RegisterCustomOps", b"RegisterCustomOpz")
    (tmp_path / "new").write_bytes(spoiled)
    (tmp_path / "new").replace(path)
    with pytest.raises(InputError, match="RegisterCustomOps"):
        open_runner(exported, Backend.CPU, Path(path))
