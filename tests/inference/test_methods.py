"""The example that compares the methods."""

import runpy
from pathlib import Path

import keras
import numpy as np
import pytest

import bayesian_layers as bl

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore:The chains")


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
