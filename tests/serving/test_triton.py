"""Packaged models in the real Triton server, with clients that call it at the same time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mhc_export
from mhc_export.runtimes import Backend, open_runner
from testkit.triton import server
from tests import tensorrt_needs as needs
from tests.tensorrt_models import exported, mixing, written

CLIENTS = 8  # a full batch, which the server runs without waiting longer
SCALARS = """(float[n] x, float gain) => (float total) {
    y = Mul (x, gain)
    total = ReduceSum <keepdims = 0> (y) }"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="module")
def client(folder):
    for model in (
        exported(),
        mixing(folder / "sequence_first.onnx", axis=0),
        written(folder / "scalars.onnx", SCALARS),
    ):
        mhc_export.package(model, folder / "models", queue_delay_us=30_000_000)
    numbers = written(
        folder / "numbers.onnx", "(float[batch] x) => (float[batch] y) { y = Neg (x) }"
    )
    mhc_export.package(numbers, folder / "models", max_batch_size=8, queue_delay_us=30_000_000)
    with needs.skipping(), server.serving(folder / "models", folder) as client:
        yield client


def together(client, model, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda feeds: client.infer(model, **feeds), requests))


def assert_as_alone(path, requests, answers):
    stock = open_runner(path, Backend.PORTABLE)
    for feeds, answer in zip(requests, answers, strict=True):
        for name, alone in stock.run(feeds).items():
            np.testing.assert_allclose(answer[name], alone, atol=1e-4)


def test_requests_are_joined_and_each_gets_its_own_result(client):
    ids = np.random.default_rng(0).integers(50, size=(CLIENTS, 1, 7))
    requests = [{"input_ids": row} for row in ids]
    assert_as_alone(exported(), requests, together(client, "plain", requests))
    assert client.executions("plain") == 1


def test_no_request_to_a_sequence_first_model_sees_another(client, folder):
    drawn = np.random.default_rng(0).standard_normal((CLIENTS, 2, 1, 4), np.float32)
    requests = [{"x": x} for x in drawn]
    answers = together(client, "sequence_first", requests)
    assert_as_alone(folder / "sequence_first.onnx", requests, answers)


def test_scalars_travel_with_the_shape_1(client):
    answer = client.infer("scalars", x=np.float32([1, 2, 3]), gain=np.float32([2]))
    assert answer["total"].tolist() == [12]


def test_a_batch_of_single_numbers(client):
    answers = together(client, "numbers", [{"x": np.float32([[n]])} for n in range(CLIENTS)])
    assert [answer["y"].tolist() for answer in answers] == [[[-n]] for n in range(CLIENTS)]
