"""Made `0.2/tables/`, with version 0.2.0: pickled estimators, and run folders that were stopped.

`python make_0_2_tables.py FOLDER` writes into a new folder.
"""

import contextlib
import functools
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import bayesian_layers as bl
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.training.checkpoint import Checkpoint


def write_table():
    """Its `arrival` varies too little for float32, and its last five rows are copies."""
    random = np.random.default_rng(0)
    size, town = random.normal(size=40).round(2), random.choice(["Oslo", "Lima"], 40)
    arrival = (1.7e9 + 200 + 50 * size + 30 * (town == "Oslo") + random.normal(size=40)).round(1)
    frame = pd.DataFrame({"size": size, "town": town, "arrival": arrival})
    pd.concat([frame, frame[:5]]).to_csv("trips.csv", index=False)
    return pd.read_csv("trips.csv")


def estimators(frame):
    x, options = (
        frame[["size", "town"]],
        {"epochs": 5, "batch_size": 4, "ensemble_size": 2, "random_state": 0},
    )
    targets = {"regressor": 10 * frame["size"], "regressor-origin": np.c_[frame["arrival"], frame["size"]]}
    for name, y in targets.items():
        fitted = bl.estimators.BayesianRegressor("ensemble", **options).fit(x, y)
        (mean, deviation), (lower, upper) = fitted.predict(x, return_std=True), fitted.predict_interval(x)
        yield name, fitted, {"mean": mean, "deviation": deviation, "lower": lower, "upper": upper}
    labels = np.where(frame["size"] > 0, "large", "small")
    fitted = bl.estimators.BayesianClassifier("mc-dropout", **options).fit(x, labels)
    yield "classifier", fitted, {"probabilities": fitted.predict_proba(x), "classes": fitted.predict(x)}


def run_folder():
    """One method finished, and two killed after their first epoch."""
    run = ["run", "--data", "trips.csv", "--epochs", "2", "--conformal", "0.5", "--out", "run", "--method"]
    assert main([*run, "deterministic"]) == 0
    with open("predicted.csv", "w") as file, contextlib.redirect_stdout(file):
        assert main(["predict", "run/deterministic", "trips.csv"]) == 0
    save = Checkpoint.on_epoch_end

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    for method in "ivon", "auto":
        with mock.patch.object(Checkpoint, "on_epoch_end", save_and_stop):
            main([*run, method])
    for name in "run/.lock", "run/report.html":
        Path(name).unlink()
    shutil.rmtree("run/deterministic/serving")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):  # So that no path of this machine is stored.
        frame = write_table()
        with mock.patch.object(bl.models, "mlp", functools.partial(bl.models.mlp, hidden_units=(4,))):
            for name, fitted, answers in estimators(frame):
                Path(f"{name}.pickle").write_bytes(pickle.dumps(fitted))
                np.savez(f"{name}.npz", **answers)
        run_folder()
