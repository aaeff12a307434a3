"""The monitor, and the log that it writes."""

import json

import pytest
import torch
from pytest import approx

from mhc_export import diagnose
from mhc_export.errors import InputError
from mhc_export.nn import Monitor
from tests.diagnosis import built


@pytest.fixture
def log(tmp_path):
    """Of a model that collapses after step 10."""
    model, path = built.static(), tmp_path / "streams.jsonl"
    monitor = Monitor(model, built.tokens(), path, every=10)
    for step in range(21):
        if step == 15:
            model.load_state_dict(built.static(collapse_from=1).state_dict())
        monitor.step(step, loss=torch.tensor(step / 10, requires_grad=True))
    return path


def steps(path):
    return [snapshot.step for snapshot in diagnose(path).histories[0].snapshots]


def test_diagnose_reads_the_log(log):
    report = diagnose(log)
    assert report.sites == diagnose(built.static(collapse_from=1), built.tokens()).sites
    assert [s.metrics["loss"] for s in report.histories[0].snapshots] == [0, 1, 2]
    assert "The collapse set in between step 10 and step 20." in report.advice


def test_hooks_read_mhc_as_capture_does(tmp_path):
    model, _ = built.grown(depth=2)
    with torch.no_grad():
        model[0].connection.scale.fill_(1)
    hooked = Monitor(model, built.features(), tmp_path / "log.jsonl").record(0).sites
    captured = diagnose(model, built.features(), ablations="none").sites
    for ours, theirs in zip(hooked, captured, strict=True):
        for field in ("cosine", "pre_entropy", "post_entropy", "from_identity", "sinkhorn_errors"):
            assert getattr(ours, field) == approx(getattr(theirs, field), abs=1e-5)


def test_training_is_left_as_it_was(tmp_path):
    model = built.static().train()
    model.out = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Dropout(), model.out)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random = torch.get_rng_state()
    Monitor(model, built.tokens(), tmp_path / "log.jsonl").record(0)
    assert torch.equal(random, torch.get_rng_state())
    assert all(part.training and not part._forward_hooks for part in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_run_that_was_killed_and_resumed(log):
    log.write_bytes(log.read_bytes()[:-100])
    assert steps(log) == [0, 10]
    Monitor(built.static(), built.tokens(), log).record(5)
    assert steps(log) == [0, 5]


def test_another_file_is_not_written_to(tmp_path):
    (path := tmp_path / "notes.jsonl").write_text("my notes")
    with pytest.raises(InputError, match="not JSON"):
        Monitor(built.static(), built.tokens(), path)
    assert path.read_text() == "my notes"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"format": "other"}, "was not written by"),
        ({"step": "ten"}, "step is"),
        ({"sites": []}, "has no sites"),
        ({"sites": [{"name": "a"}]}, "kind is missing"),
    ],
)
def test_a_bad_record_is_named(log, change, message):
    first = log.read_text().splitlines()[0]
    log.write_text(f"{first}\n{json.dumps(json.loads(first) | change)}\n")
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        diagnose(log)
