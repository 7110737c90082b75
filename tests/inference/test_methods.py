"""The command's recipes, and the example that compares the methods."""

import dataclasses
import runpy
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

import bayesian_layers as bl
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import load_problem
from bayesian_layers.experiments.training.resumable import ResumableJob
from bayesian_layers.recipes.methods import RECIPES
from bayesian_layers.recipes.training.plan import default_plan

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore:The chains")


@pytest.mark.parametrize(
    ("model", "epochs", "beta_2", "temperature"),
    [("wrn-10-1", 400, 1 - 8 / 1600, 0.01), ("wrn-10-1", 1, 0.99, 0.01), ("lenet", 400, None, 0.5)],
)
def test_ivon_has_a_short_memory_and_a_low_temperature_only_in_a_wide_resnet(
    model, epochs, beta_2, temperature, tmp_path, monkeypatch
):
    x = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype="uint8")
    np.savez(tmp_path / "images.npz", x=x, y=np.arange(40) % 2)
    flags = {"model": model, "epochs": epochs, "batch_size": 8, "out": str(tmp_path)}
    settings = Settings(data=[str(tmp_path / "images.npz")], **flags)
    problem = load_problem(settings.data, **settings.reading)
    plan = dataclasses.replace(default_plan(settings, problem.train.rows), steps_per_epoch=4)
    fit = mock.Mock(side_effect=InterruptedError)
    monkeypatch.setattr(ResumableJob, "fit", fit)
    with pytest.raises(InterruptedError):
        RECIPES.get("ivon").train(
            ResumableJob(method="ivon", problem=problem, settings=settings, plan=plan, seed=0)
        )
    _, optimizer = fit.call_args.args
    assert (optimizer.beta_2, optimizer.temperature) == (beta_2, temperature)


@pytest.mark.parametrize("method", ["hmc", "sgld", "csghmc", "svgd", "swag", "laplace", "ivon", "mile"])
def test_a_short_run_beats_the_mean_in_the_targets_units(method, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    np.savez(tmp_path / "line.npz", x=x, y=500 + 100 * x[:, 0] + 30 * rng.normal(size=400))
    flags = {"epochs": 4, "batch_size": 8, "samples": 8, "out": str(tmp_path)}
    if method == "sgld":  # Its default rate is meant for thousands of steps.
        flags["learning_rate"] = 0.01
    settings = Settings(data=[str(tmp_path / "line.npz")], **flags)
    problem = load_problem(settings.data, **settings.reading)
    plan = dataclasses.replace(
        default_plan(settings, problem.train.rows), model_options={"hidden_units": [16]}
    )
    model = RECIPES.get(method).train(
        ResumableJob(method=method, problem=problem, settings=settings, plan=plan, seed=0)
    )
    x, y = problem.test.arrays()
    predictive = model.predictive(x)
    assert -np.mean(predictive.log_prob(y)) < np.log(2 * np.pi * np.e * np.var(y)) / 2 - 0.3
    assert np.min(predictive.epistemic_variance) > 0


def test_the_gap_example_runs_small(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    main = runpy.run_path(str(EXAMPLES / "gap.py"))["main"]
    table = main(size=0.1, methods=["deterministic", "laplace, kronecker"], out=tmp_path)
    assert table["deterministic"]["spread, gap"] == 0 < table["laplace, kronecker"]["spread, gap"]
    assert table["deterministic"]["distance, gap"] > table["deterministic"]["distance, data"] > 0
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")


def test_validation_rows_narrow_the_laplace_posterior_of_a_network_that_fits_perfectly(digits):
    x, x_held, y, y_held = digits
    model = bl.BayesianModel(bl.models.mlp((64,), 10, hidden_units=(32,)), "categorical")
    model.compile(keras.optimizers.Adam(0.02), steps_per_execution=50)
    model.fit(np.tile(x[:300], (40, 1)), np.tile(y[:300], 40), verbose=0)
    nll = [
        -np.mean(
            bl.inference.laplace(model, x[:300], y[:300], validation_data=held)
            .predictive(x_held)
            .log_prob(y_held)
        )
        for held in (None, (x_held, y_held))
    ]
    assert nll[1] < 0.8 * nll[0]
