"""The command and the estimators are two fronts of one `train`."""

import json

import keras
import numpy as np
import pandas as pd
import pytest

from bayesian_layers.estimators import BayesianClassifier, BayesianRegressor
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running.run import run


def homes(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 6)).round(3), columns=list("abcdef"))
    frame["price"] = (100 + 10 * frame.a + 5 * random.normal(size=rows)).round(2)
    return frame


def command(frame, test, tmp_path, method, **flags):
    frame.to_csv(tmp_path / "data.csv", index=False)
    test.to_csv(tmp_path / "test.csv", index=False)
    files = {"data": [str(tmp_path / "data.csv")], "test": [str(tmp_path / "test.csv")]}
    run(Settings(**files, method=[method], out=str(tmp_path / "run"), **flags), scores_only=True)
    scores = json.loads((tmp_path / "run/results.json").read_text())["methods"][method]
    return keras.models.load_model(tmp_path / "run" / method / "model.keras"), scores


@pytest.mark.parametrize(("method", "has_classes"), [("auto", False), ("rank1", True)])
def test_the_same_rows_method_settings_and_seed_give_the_same_model(method, has_classes, tmp_path):
    frame = homes(80, 0)
    if has_classes:
        frame["price"] = np.where(frame.a > 0, "dear", "cheap")
    else:
        frame.insert(1, "town", np.resize(["Oslo", "Lima", "Pune"], 80))
        frame["price"] += 1.7e9  # Float32 would merge these.
    frame, options = pd.concat([frame, frame[:9]]), {"epochs": 3, "batch_size": 8, "ensemble_size": 2}
    model, scores = command(frame, frame[:10], tmp_path, method, seed=7, **options)

    frame = frame.sample(frac=1, random_state=0)
    estimator = (BayesianClassifier if has_classes else BayesianRegressor)(method, random_state=7, **options)
    estimator.fit(frame.iloc[:, :-1], frame.price)
    x = estimator.model_inputs(frame)
    np.testing.assert_equal(model.predict(x, verbose=0), estimator.model_.predict(x, verbose=0))
    if not has_classes:
        assert np.std(model.predict(x, verbose=0)["mean"][:, 0] - frame.price) < 10 > scores["test"]["rmse"]
    for choice in scores["training"]["choices"]:
        assert any(note.endswith(choice["reason"]) for note in estimator.notes_)


def test_intervals_cover_new_rows_when_every_row_stands_six_times(tmp_path):
    frame, new = pd.concat([homes(240, 0)] * 6), homes(1000, 1)
    _, scores = command(frame, new, tmp_path, "deterministic")
    assert 0.8 < scores["test"]["coverage_90"] < 0.97  # The noise is fitted to 30 rows.


def test_the_default_checkpoint_can_be_named_as_a_frozen_encoder():
    flags = {"data": ["mail.csv"], "text_column": "body"}
    named = Settings(**flags, pretrained="sentence-transformers/all-MiniLM-L6-v2")
    assert named.names_backbone and named.reading["wants"] == "text"
    assert not Settings(**flags).names_backbone
