"""A long step says so, also where there is no terminal."""

import logging

from mhc_export import progress


def test_a_log_hears_of_a_long_step_once_a_minute(caplog, monkeypatch):
    clock = iter([0, 30, 120, 150, 480])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    monkeypatch.setattr(progress.log, "propagate", True)
    with caplog.at_level(logging.INFO, progress.log.name):
        progress.announce("Short", 59)
        progress.announce("Long", 9000)
        with progress.step("Checking", 8) as advance:
            for amount in (1, 1, 1, 5):
                advance(amount)
    assert caplog.messages == ["Long: roughly 2.5 h.", "Checking: 25% done, roughly 6 min left."]
