"""`diagnose`, as users call it."""

import base64
import json
import re
from xml.etree import ElementTree

import pytest
import torch
from pytest import approx

from examples import small_model
from mhc_export import diagnose
from mhc_export.cli.app import run
from mhc_export.diagnosis.diagnose import training_steps
from mhc_export.errors import InputError
from mhc_export.options import LoadOptions
from testkit import tiny_hf
from tests.diagnosis import built

CODE = ["--code", built.__file__]


def cosines(report):
    return [site.cosine for site in report.sites]


def whole(report, action, number=None):
    (found,) = (
        a for a in report.ablations if (a.action, a.number, a.site) == (action, number, None)
    )
    return found


def test_a_healthy_model():
    report = diagnose(built.static(), built.tokens())
    assert not report.collapsed and report.first_collapsed_site is None
    assert report.verdict.startswith("Not collapsed") and max(cosines(report)) < 0.8
    assert [site.name for site in report.sites] == [*(f"layers.{i}" for i in range(4)), "fuse"]
    assert whole(report, "average").relative_change > 0.1
    assert report.inputs == "user"


def test_a_model_that_collapses_half_way():
    report = diagnose(built.static(collapse_from=2), built.tokens())
    assert (report.first_collapsed_site, report.first_collapsed_name) == (2, "layers.2")
    averaged = {a.site: a.relative_change for a in report.ablations if a.action == "average"}
    assert averaged[3] < 0.01 < averaged[1]


def test_streams_that_never_differ():
    report = diagnose(built.static(shared=4), built.tokens())
    assert report.collapsed and "never differ" in report.verdict
    assert whole(report, "keep", 3).top1_agreement == 1
    assert any("one stream would nearly do" in line for line in report.advice)


def test_captured_mhc_is_measured_and_ablated_as_its_own_code_would_be():
    model, tokens = small_model.plain_model(rounds=3), built.tokens()

    def forward(change):
        seen, streams = [], model.embed(tokens).unsqueeze(-2).repeat(1, 1, 4, 1)
        for block in model.blocks:
            seen.append(streams := block(streams))
            streams = change(streams)
        head = small_model.hc_head(streams, model.head.fn, model.head.scale, model.head.base)
        return model.out(model.norm(head)).log_softmax(-1).detach(), seen

    report = diagnose(model, tokens, metric=lambda outputs, inputs: outputs[0].mean())
    logs, seen = forward(lambda streams: streams)
    assert not report.sites[0].differ
    for site, streams in zip(report.sites[1:], seen, strict=True):
        first_pair = torch.cosine_similarity(streams[..., 0, :], streams[..., 1, :], -1)
        assert site.pair_cosines[0] == approx(first_pair.mean().item(), abs=1e-5)
    assert report.metric == approx(model(tokens).mean().item(), abs=1e-5)

    changes = {
        ("keep", 2): forward(lambda streams: streams[..., 2:3, :].expand_as(streams))[0],
        ("average", None): forward(lambda s: s.mean(-2, keepdim=True).expand_as(s))[0],
    }
    for block in model.blocks:
        block.rounds = 1
    changes["rounds", 1] = forward(lambda streams: streams)[0]
    for key, changed in changes.items():
        kl = (logs.exp() * (logs - changed)).sum(-1).mean().item()
        same = (logs.argmax(-1) == changed.argmax(-1)).float().mean().item()
        assert (whole(report, *key).kl, whole(report, *key).top1_agreement) == approx(
            (kl, same), 1e-3
        )


def test_captured_mhc_built_to_collapse():
    model = small_model.plain_model(rounds=2, depth=3)
    with torch.no_grad():
        for block in model.blocks[1:]:  # a uniform C, and equal post gates
            block.scale[1:], block.base[4:] = 0, 0
    report = diagnose(model, built.tokens(), ablations="none")
    assert report.first_collapsed_site == 2
    assert any("nearly uniform at 2 of 3 sites" in line for line in report.advice)


def test_a_transformers_model_with_padding():
    inputs = tiny_hf.tokens(3, 9, padding="left")
    report = diagnose(tiny_hf.hy_v4(depth=1), inputs, ablations="model")
    assert [site.tokens for site in report.sites] == [inputs[1].sum()] * 3
    assert whole(report, "average").kl > 0


def test_batches_and_padding_change_nothing():
    model, tokens = built.static(), built.tokens(7)
    expected = approx(cosines(diagnose(model, tokens, ablations="none")), abs=1e-6)
    assert cosines(diagnose(model, tokens, ablations="none", batch_size=2)) == expected
    assert cosines(diagnose(model, batches=iter(tokens.split(3)), ablations="none")) == expected
    padded = torch.nn.functional.pad(tokens, (0, 5))
    mask = (torch.arange(11) < 6).long().expand(7, -1)
    assert cosines(diagnose(model, (padded, mask), ablations="none")) == expected


def test_a_lone_row_is_measured_on_the_path_that_the_model_takes_for_it():
    model, tokens = small_model.plain_model(rounds=1, depth=1), built.tokens(3)
    model.embed.register_forward_hook(lambda _, args, x: x * 1000 if x.shape[0] == 1 else x)
    alone = 1000 * model.embed.weight[tokens[2]].abs().max().item()
    for batches in (tokens.split(2), [tokens[2:]]):
        assert diagnose(model, batches=batches, ablations="none").sites[0].peak == approx(alone)


def test_a_saved_program_reads_as_its_model(tmp_path):
    model = built.static(collapse_from=2)
    torch.export.save(torch.export.export(model, (built.tokens(),)), tmp_path / "model.pt2")
    saved, live = diagnose(tmp_path / "model.pt2"), diagnose(model, built.tokens())
    assert saved.inputs == "file"
    assert cosines(saved) == approx(cosines(live), abs=1e-6)
    assert [a.kl for a in saved.ablations] == approx([a.kl for a in live.ablations], abs=1e-6)


@pytest.mark.parametrize(("gain", "words"), [(1e5, "overflows fp16"), (torch.nan, "NaN")])
def test_streams_out_of_range(gain, words, tmp_path):
    model = built.static()
    model.layers[1].norm.weight.data *= gain
    report = diagnose(model, built.tokens(), html=tmp_path / "report.html")
    assert report.fp16_headroom < 1
    assert any(words in line for line in report.advice)


def test_the_command_on_several_checkpoints(tmp_path, capsys):
    files = [tmp_path / f"<b>$x^$-{step}.pt" for step in (1000, 200)]
    torch.save(built.static(collapse_from=1), files[0])
    torch.save(built.static(), files[1])
    torch.save(built.tokens(), tmp_path / "inputs.pt")
    command = ["diagnose", *map(str, files), *CODE, "--sample-inputs", str(tmp_path / "inputs.pt")]
    assert run([*command, "--json", "--html", str(tmp_path / "report.html")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["collapsed"] is True and report["first_collapsed_site"] == 1
    snapshots = report["histories"][0]["snapshots"]
    assert [(s["step"], s["collapsed"]) for s in snapshots] == [(200, False), (1000, True)]

    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;$x^$" in page and "<b>$x" not in page and "<script" not in page
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    assert len(images) == page.count("src=") >= 6
    assert all(ElementTree.fromstring(base64.b64decode(i)).tag.endswith("svg") for i in images)


def test_random_inputs_are_labelled(tmp_path, capsys):
    torch.save(built.static(collapse_from=0), tmp_path / "model.pt")
    (tmp_path / "metric.py").write_text("def seven(outputs, inputs):\n    return 7.25\n")
    metric = ["--metric", f"{tmp_path / 'metric.py'}:seven"]
    assert run(["diagnose", str(tmp_path / "model.pt"), *CODE, *metric]) == 0
    shown = capsys.readouterr().out
    assert "RANDOM" in shown and "COLLAPSED" in shown and "7.25" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"html": "model.pt"}, "ends in .html"),
        ({"ablations": "all"}, "Choose none"),
        ({"metric": lambda outputs, inputs: outputs[0]}, "the metric failed"),
        ({"metric": "accuracy"}, "names no function"),
        ({"options": LoadOptions(only_mhc=True)}, "whole model"),
        ({"batches": [built.tokens()]}, "not both"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        diagnose(built.static(), built.tokens(), **arguments)


def test_a_model_without_streams_is_refused():
    with pytest.raises(InputError, match="has no mHC"):
        diagnose(built.Residual(), built.features())


def test_steps_are_read_from_names_that_differ_in_one_number():
    assert training_steps(["v4/step1000.pt", "v4/step200.pt"]) == [1000, 200]
    assert training_steps(["a1.pt", "b1.pt"]) is None
    assert training_steps(["run1/step5.pt", "run2/step7.pt"]) is None
