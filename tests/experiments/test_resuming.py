"""`--method auto` in the command."""

from unittest import mock

import numpy as np
import pytest

from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.running.checkpoint import Checkpoint
from bayesian_layers.training.methods import METHODS


def test_auto_resumes_to_the_same_model(make_job, tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(100, 2))
    np.savez(tmp_path / "rows.npz", x=x, label=(x[:, 0] > 0) * 1)
    save = Checkpoint.on_epoch_end

    def train(out):
        return METHODS.get("auto").train(make_job("auto", out, data=[str(tmp_path / "rows.npz")], epochs=3))

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "on_epoch_end", save_and_stop), pytest.raises(KeyboardInterrupt):
        train("killed")
    for found, expected in zip(train("killed").get_weights(), train("whole").get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert "auto  resumes after epoch 1 of 3" in capsys.readouterr().out


def test_images_are_refused(images, tmp_path, capsys):
    assert main(["run", "--data", images, "--method", "tabm", "--out", str(tmp_path)]) == 1
    assert "tabm is for tables" in capsys.readouterr().err
