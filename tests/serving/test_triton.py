"""Packaged models in the real Triton server, with clients that call it at the same time."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import mhc_export
from examples import triton_client
from mhc_export.runtimes import Backend, open_runner
from testkit import raw_generation
from testkit.triton import server
from tests import tensorrt_needs as needs
from tests.serving.models import COUNTING, with_cache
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
    counting = written(folder / "counting.onnx", COUNTING)
    for model, name, options in (
        (exported(), "staged", {"stages": 3, "queue_delay_us": 30_000_000}),
        (with_cache(), "carried", {"stages": 3}),
        (with_cache(), "kept", {"conversations": 2}),
        (with_cache(), "kept_staged", {"conversations": 2, "stages": 3}),
        (counting, "counting", {"conversations": 2}),
        (counting, "one_place", {"conversations": 1, "idle_seconds": 1}),
    ):
        backend = "cpu" if model == exported() else "portable"
        mhc_export.package(model, folder / "models", name=name, backend=backend, **options)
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


def test_stages_in_a_row_equal_the_whole_file_and_each_joins_requests(client):
    ids = np.random.default_rng(1).integers(50, size=(CLIENTS, 1, 7))
    requests = [{"input_ids": row} for row in ids]
    assert_as_alone(exported(), requests, together(client, "staged", requests))
    assert [client.executions(f"staged_stage{index}") for index in (1, 2, 3)] == [1, 1, 1]


def test_stages_take_a_cache_in_the_request_as_the_whole_file_does(client):
    cache, total = (
        raw_generation.empty_cache(raw_generation.open_session(str(with_cache()), None), 2),
        0,
    )
    for length in (11, 1):
        total += length
        ids = np.random.default_rng(total).integers(97, size=(2, length))
        feeds = {"input_ids": ids, "attention_mask": np.ones((2, total), np.int64), **cache}
        answer = client.infer("carried", **feeds)
        assert_as_alone(with_cache(), [feeds], [answer])
        cache = {name: answer[name.replace("past_key_values", "present")] for name in cache}


@pytest.mark.parametrize("model", ["kept", "kept_staged"])
def test_conversations_at_once_each_get_the_tokens_of_the_file(client, model):
    """There are more of them than places, and two have the same length at every step."""
    prompts, steps = [[3, 1, 4], [15, 92, 6], [5], list(range(20, 33))], 12
    session, expected = raw_generation.open_session(str(with_cache()), None), []
    for prompt in map(np.atleast_2d, prompts):
        tokens = raw_generation.generate(session, prompt, np.ones_like(prompt))
        expected.append([int(token) for (token,) in islice(tokens, steps)])
    streams = [triton_client.generate(client.url, model, prompt, steps) for prompt in prompts]
    in_turns = list(zip(*zip(*streams[:2], strict=True), strict=True))
    assert list(map(list, in_turns)) == expected[:2] and expected[0] != expected[1]
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = [triton_client.generate(client.url, model, prompt, steps) for prompt in prompts]
        assert list(pool.map(list, streams)) == expected


@pytest.mark.parametrize("claimed", [1, 2, 4])
def test_a_request_that_does_not_continue_its_conversation_changes_nothing(client, claimed):
    """The cache has one entry for each four tokens, so its own length would not tell."""
    conversation = triton_client.Conversation(client.url, "counting")
    assert conversation.send([1, 2, 3]).tolist() == [6, 1]
    conversation.length = claimed
    with pytest.raises(RuntimeError, match="cover exactly the conversation so far"):
        conversation.send([100])
    conversation.length = 3
    assert conversation.send([4, 5], end=True).tolist() == [15, 2]


def test_the_client_ends_its_conversation_at_the_stop_token(client, monkeypatch):
    monkeypatch.setattr("uuid.UUID.hex", "stopped")
    assert list(triton_client.generate(client.url, "counting", [5], 9, stop=0)) == []
    conversation = triton_client.Conversation(client.url, "counting")
    conversation.length = 2
    with pytest.raises(RuntimeError, match="START flag"):
        conversation.send([1])


def test_an_abandoned_conversation_gives_up_its_place_and_leaves_nothing_to_the_next(client):
    abandoned, waiting = (triton_client.Conversation(client.url, "one_place") for _ in range(2))
    abandoned.send([10, 20, 30, 40, 50])
    assert waiting.send([7], end=True).tolist() == [7, 1]
    with pytest.raises(RuntimeError, match="START flag"):
        abandoned.send([60])
