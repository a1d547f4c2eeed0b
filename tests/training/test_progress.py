"""What a run shows, on a terminal and elsewhere."""

import logging
import re
import sys

import pytest
from support import PLAIN, bowl, regression

import downhill
from downhill.training import progress

FIGURES = "rate=0.25 loss=1.562 valid=0.3906 best=0.3906"
ENDING = "stopped at epoch 3 (max_updates); best loss 0.390625 at epoch 3"


def fit(**options):
    options = {"algo": "sgd", "learning_rate": 0.25, "max_updates": 3, **options}
    return downhill.minimize(bowl()[1], mode=PLAIN, **options)


def test_lines_go_to_stderr(capsys):
    fit()
    out, err = capsys.readouterr()
    first, figures, last = err.splitlines()
    assert (out, first, last) == (
        "",
        "downhill: SGD trains w (1,) on the library engine",
        f"downhill: {ENDING}",
    )
    assert figures.startswith(f"downhill: epoch 3 {FIGURES} time=")


def test_false_is_silent(capsys):
    fit(progress=False)
    assert capsys.readouterr() == ("", "")


def test_with_logging_on_each_line_appears_once(capsys, caplog, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with caplog.at_level(logging.INFO, "downhill"):
        fit()
    assert caplog.messages.count(ENDING) == 1
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("limits", [{}, {"max_updates": 1e6}, {"max_updates": float("inf")}])
def test_a_terminal_gets_a_bar(capsys, monkeypatch, limits):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit(max_steps=3, **limits)
    bar = capsys.readouterr().err.split("\r")[-1].splitlines()[0]
    assert re.fullmatch(rf"epoch 3(/3 \S+)? {FIGURES} \d\d:\d\d(<00:00)? *", bar)


def test_a_long_epoch_shows_its_loss_so_far(capsys, monkeypatch):
    monkeypatch.setattr(progress.Lines, "interval", 0)
    _, loss, data = regression()
    downhill.minimize(loss, data, algo="rmsprop", max_updates=1, shuffle=False, mode=PLAIN)
    assert f"epoch 0 rate=0.0001 loss={(data[1][:32] ** 2).mean():.4g} " in capsys.readouterr().err
