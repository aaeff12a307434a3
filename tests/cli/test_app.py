"""The program around the commands: its own options, and its exit statuses."""

import errno
import inspect
from importlib import import_module, metadata

import pytest

from mhc_export.cli.app import COMMANDS, run


def test_version(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"mhc-export {metadata.version('mhc-export')}\n"


def test_help_shows_each_summary_whole(capsys):
    assert run(["--help"]) == 0
    shown = "".join(capsys.readouterr().out.split())
    for name in COMMANDS:
        text = inspect.getdoc(import_module(f"mhc_export.cli.{name}").command)
        assert name + "".join(text.partition("\n\n")[0].split()) in shown


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyError("100%s"), 4, "internal error: KeyError: '100%s'"),
        (MemoryError(), 3, "ran short of memory"),
        (OSError(errno.ENOSPC, "No space left on device"), 3, "No space left"),
    ],
)
def test_a_failure_that_is_not_the_inputs_is_not_called_so(
    error, status, message, monkeypatch, capsys
):
    def command() -> None:
        raise error

    monkeypatch.setattr("mhc_export.cli.doctor.command", command)
    assert run(["doctor"]) == status
    assert message in capsys.readouterr().err


def test_a_path_that_the_system_refuses_is_bad_input(capsys):
    assert run(["inspect", "x" * 300]) == 2
    assert "too long" in capsys.readouterr().err
