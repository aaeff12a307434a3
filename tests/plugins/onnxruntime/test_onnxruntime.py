"""The ONNX Runtime library, as a program that deploys it sees it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import mhc_export
from mhc_export.errors import InputError
from mhc_export.onnx import nodes, storage
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import OPS, DType, Size, Slot
from mhc_export.tensors import to_numpy, to_torch
from testkit import programs
from testkit.problems import BOUNDARY, FAULTS, Problem, failures

SIZE = Size(4, 520, DType.FP32)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    out = tmp_path_factory.mktemp("kernels") / "a folder, ünïcode"
    return mhc_export.kernels(m=SIZE.m, h=SIZE.h, out=out).library


def _saved(spec, folder, bodies=False):
    """With no bodies, a session that runs has used the library."""
    model = nodes.site_model(spec)
    if not bodies:
        model.functions.clear()
    storage.save(model, folder / "site.onnx")
    return folder / "site.onnx"


def _feeds(inputs):
    return {slot.value: to_numpy(tensor) for slot, tensor in inputs.items()}


def _check(runner, spec, inputs):
    outputs = {Slot(name): to_torch(array) for name, array in runner.run(_feeds(inputs)).items()}
    assert not failures(spec, inputs, outputs), spec


def test_a_library_for_a_size_serves_every_op(library, tmp_path):
    for op in OPS:
        spec, inputs = Problem(op).make(SIZE, 2)
        _check(open_runner(_saved(spec, tmp_path), Backend.CPU, library, 1), spec, inputs)


@pytest.mark.parametrize("dtype", DType)
def test_known_faults_and_no_tokens(dtype, tmp_path):
    for problem in FAULTS.values():
        size = replace(SIZE, dtype=dtype)
        runner = open_runner(_saved(problem.make(size, 0)[0], tmp_path), Backend.CPU, threads=2)
        for tokens in (0, 1, 35):
            _check(runner, *problem.make(size, tokens))


@pytest.mark.parametrize("other", [{"h": 512}, {"m": 2}, {"dtype": DType.BF16}], ids=str)
def test_another_size_is_refused(library, tmp_path, other):
    spec, _ = Problem().make(replace(SIZE, **other), 1)
    with pytest.raises(InputError, match=f"built for {SIZE.namespace}.*{spec.size.namespace}"):
        open_runner(_saved(spec, tmp_path, bodies=True), Backend.CPU, library)


def test_a_library_that_lacks_an_op_is_refused(library, tmp_path):
    op = programs.ops_of(programs.sample("eps_outside", SIZE.m, SIZE.h))[0]
    with pytest.raises(InputError, match=f"has no kernel for {op.name}"):
        open_runner(_saved(Problem(op).make(SIZE, 1)[0], tmp_path, True), Backend.CPU, library)


def test_a_file_without_its_bodies_is_explained(tmp_path):
    with pytest.raises(InputError, match=f"lost the body of {BOUNDARY}"):
        open_runner(_saved(Problem().make(SIZE, 1)[0], tmp_path), Backend.PORTABLE)


def test_inputs_that_disagree_are_refused(library, tmp_path):
    spec, inputs = Problem().make(SIZE, 3)
    runner = open_runner(_saved(spec, tmp_path), Backend.CPU, library)
    with pytest.raises(InputError, match=r"post has shape \[2, 4, 1\], but must have \[3, 4, 1\]"):
        runner.run(_feeds(inputs | {Slot.POST: inputs[Slot.POST][:2]}))


@pytest.fixture
def session(library, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(str(library))
    path = _saved(Problem(BOUNDARY).make(SIZE, 0)[0], tmp_path)
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def test_eight_threads_on_one_session_get_the_same_bits(session):
    feeds = [_feeds(Problem().make(SIZE, 1 + 7 * n, seed=n)[1]) for n in range(8)]
    alone = [session.run(None, feed) for feed in feeds]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda feed: session.run(None, feed), feeds * 25))
    for got, wanted in zip(together, alone * 25, strict=True):
        assert all(map(np.array_equal, got, wanted))


def test_a_session_of_one_thread_gets_the_same_bits(session, library, tmp_path):
    serial = open_runner(tmp_path / "site.onnx", Backend.CPU, library, 1)
    for tokens in (1, 3, 40):
        feeds = _feeds(Problem().make(SIZE, tokens)[1])
        assert all(map(np.array_equal, serial.run(feeds).values(), session.run(None, feeds)))


def test_ten_thousand_runs_do_not_grow_memory(session):
    feeds = [_feeds(Problem().make(SIZE, tokens)[1]) for tokens in (1, 33, 2, 16, 0, 5, 1, 3)]

    def pages_after(runs):
        for n in range(runs):
            session.run(None, feeds[n % len(feeds)])
        return int(Path("/proc/self/statm").read_text().split()[1])

    warm = pages_after(1000)
    assert pages_after(10_000) - warm < 64  # 26 bytes a run
