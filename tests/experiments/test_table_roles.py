"""`--exposure` and `--split-by`, from the flags to the saved model."""

import json

import keras
import numpy as np
import pandas as pd
import pytest

from bayesian_layers.experiments.cli import main


def test_the_saved_model_has_the_offset_and_has_learned_from_the_rows_that_split_by_scores(tmp_path):
    """The last year brings a new kind of policy, with five times the claims."""
    random, year = np.random.default_rng(0), np.repeat(np.arange(2020, 2025), 80)
    kind, years = np.where(year < 2024, "old", "new"), random.uniform(0.5, 2, 400)
    claims = random.poisson(years * np.where(kind == "old", 4, 20))
    frame = pd.DataFrame({"year": year, "kind": kind, "years": years, "claims": claims})
    frame.to_csv(tmp_path / "claims.csv", index=False)
    flags = "--exposure years --split-by year --task regression --method deterministic --epochs 15"
    assert (
        main(["run", "--data", str(tmp_path / "claims.csv"), "--out", str(tmp_path / "run"), *flags.split()])
        == 0
    )

    model = keras.models.load_model(tmp_path / "run/deterministic/model.keras")
    mean = model.predict(pd.DataFrame({"kind": "new", "years": [0, 1, 3]}), verbose=0)["mean"][:, 0]
    np.testing.assert_allclose(mean, mean[1] * np.array([0, 1, 3]), rtol=1e-4)
    assert mean[1] == pytest.approx(20, rel=0.2)
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["methods"]["deterministic"]["shift"]["rmse"] > 15  # That of a model without the last year.
