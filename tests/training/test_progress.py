import math
import sys
import time

import keras
import numpy as np
import pytest

import bayesian_layers as bl
from bayesian_layers import _progress
from bayesian_layers.training.loop.progress import Progress


def two_fits_that_stop_early(progress):
    with progress:
        for _ in range(2):
            progress.set_params({"epochs": 3, "steps": 5})
            progress.on_train_begin()
            for epoch in range(2):
                progress.on_epoch_begin(epoch)
                progress.on_train_batch_end(4)
                progress.on_epoch_end(epoch, {"val_mse": 4.0})


@pytest.mark.parametrize(
    ("is_terminal", "parts"),
    [(True, ["ensemble", "100%", "epoch 2/3, validation RMSE 2"]), (False, ["ensemble  trained in"])],
)
def test_a_method_takes_one_line_however_many_fits_it_has(is_terminal, parts, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    two_fits_that_stop_early(Progress("ensemble", quiet_seconds=math.inf))
    assert capsys.readouterr().out == ""
    two_fits_that_stop_early(Progress("ensemble"))
    printed = capsys.readouterr().out
    assert printed.count("\n") == 1
    assert ("\r" in printed) == is_terminal
    assert all(part in printed.split("\r")[-1] for part in parts)


@pytest.mark.parametrize(("is_terminal", "verbose"), [(True, "auto"), (False, "auto"), (True, 0)])
def test_a_long_call_shows_its_rows_on_a_terminal(is_terminal, verbose, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0.0)

    def slow_batches():
        yield from [(np.ones((3, 2), "float32"),)] * 2
        time.sleep(0.8)

    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]), "categorical")
    model.predict(slow_batches(), verbose=verbose)
    assert ("Predicting: 6 rows read" in capsys.readouterr().err) == bool(is_terminal and verbose)


def test_a_trial_does_not_begin_the_quiet_time_again(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    first = Progress("auto", quiet_seconds=10)
    monkeypatch.setattr("time.monotonic", lambda: 9.0)
    trial = first.followed_by("auto (trial)")
    assert not trial.is_shown
    monkeypatch.setattr("time.monotonic", lambda: 10.0)
    assert trial.is_shown
