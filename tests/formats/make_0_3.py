"""Made the files in `0.3/`, one for each kind of saved thing that version 0.3 added.

`python -m tests.formats.make_0_3 FOLDER [MAKER...]` writes into a new folder. Some files also hold the older
classes that no stored file had.
"""

import contextlib
import functools
import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd

import bayesian_layers as bl
from bayesian_layers.data import ArrayRows, Dataset, Schema, read_frame
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running.run import run
from bayesian_layers.inference._networks import WithOwnNoise
from bayesian_layers.likelihoods.positive import LogNormalByMean
from bayesian_layers.model.objective import UnsavedPenalty
from bayesian_layers.models.backbones.heads import Precomputed
from bayesian_layers.models.networks.fused_norm import FusedBatchNormalization
from bayesian_layers.tabular.beyond_range import BeyondRange
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.training.flag import attach_flag
from bayesian_layers.training.methods import _auto_network, auto
from tests.formats.make_0_2 import CLASSES, X, small

RUN = {
    "method": ["deterministic"],
    "epochs": 2,
    "false_alarm_rate": 0.2,
    "conformal": 0.8,
    "conformal_by": "town",
}
# Each monitor's file, and its model's.
MONITORS = {
    "table": ("run/deterministic/reference.npz", "run/deterministic/model.keras"),
    "images": ("images-monitor.npz", "images.keras"),
}


def distance_scaling():
    model = small("deterministic")
    labels = model.predict(X)["mean"].argmax(1)
    bl.calibration.fit_temperature(model, X, labels)
    bl.calibration.fit_distance_scaling(model, X, labels, training_data=X)
    return model, np.concatenate([X[:4], 9 * X[:4]])


def label_shift_and_flags():
    model = small()
    bl.calibration.fit_label_shift(model, X[X[:, 0] > 0], reference=(X, CLASSES))
    bl.evaluation.NearestNeighbors(model, X[:30]).attach(X[30:])
    model.attach(bl.decisions.Deferral.fit(model.predictive(X), budget=0.3))
    return model, X[:8]


def amounts():
    y = np.exp(X[:, :1])
    each = {
        "hurdle": bl.likelihoods.Hurdle(amounts="log-normal").scaled_to(y * (y > 1)),
        "amount": LogNormalByMean().scaled_to(y),
    }
    inputs = keras.Input((2, 3))
    stock = keras.Model(
        inputs,
        keras.layers.LSTM(2, dropout=0.3)(
            keras.layers.SimpleRNN(2, dropout=0.3, return_sequences=True)(inputs)
        ),
    )
    hidden = Precomputed(2)(bl.models.convert(stock, "mc-dropout").network(inputs := keras.Input((2, 3))))
    outputs = {name: keras.layers.Dense(one.units(1))(hidden) for name, one in each.items()}
    return bl.BayesianModel(keras.Model(inputs, outputs), each, samples=2), X[:6].reshape(3, 2, 3)


def times():
    """Unix times, which float32 would merge, as an input and as the target."""
    x = X[:, :2] * [50.0, 1.0] + [1.7e9, 0.0]
    return x, x[:, :1] + 20 * x[:, 1:] + X[:, 2:]


def origins_and_update():
    (x, y), head = times(), bl.RandomFeatureGaussianProcess(1, num_features=8)
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3), head])
    model = bl.BayesianModel(network, "gaussian", samples=2)
    model.compile()
    model.fit(x[:30], y[:30], verbose=0)
    model.update(x[30:45], y[30:45], validation_data=(x[45:], y[45:]))
    return model, x[:4]


def scaled_gp():
    x, y = times()
    return bl.gp.regression(x[:12], np.c_[y, X[:, 2] / 100][:12], num_features=8), x[12:15]


def laplace_of_probabilities():
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
    network.compile("adam", "sparse_categorical_crossentropy")
    return bl.inference.laplace(bl.BayesianModel(network, samples=2), X, CLASSES), X[:3]


def trend_and_fading():
    """The first column is the time, and the second goes far outside its range."""
    fills = {"median": [0.0, 0.0], "is_filled": [0, 0], "weights": []}
    costs, trend = [[[0.0], [0.1]]] * 5, [[0.2], [1.0]]
    inputs = keras.Input((2,))
    codes = ColumnCodes(latest=[(0, 1.0)], time=0, fills=fills, costs=costs, trend=trend)(inputs)
    far = BeyondRange(low=[-1, -1], high=[1, 1], guessed=1, most=1.0, rest=[-0.4, 2.0], ensemble_size=2)
    network = keras.Model(inputs, far([keras.layers.Dense(2)(codes), codes]))
    return bl.BayesianModel(network, "gamma"), np.float32([[0, 0], [1.5, 0], [4, 0], [50, 0], [0, 9]])


def pictures(count, start=0):
    """Smooth waves across or down, by their class."""
    numbers, grid = start + np.arange(count), np.indices((8, 8))
    waves = np.sin(grid[numbers % 2] / 2 + 1.3 * numbers[:, None, None]) + 0.1 * np.sin(
        numbers[:, None, None] * grid.prod(0)
    )
    return waves[..., None].astype("float32"), numbers % 2


def images():
    """A stock network that draws from Keras's own dropout, with the command's flag; and its monitor."""
    steps = [keras.layers.Conv2D(2, 3, strides=3), FusedBatchNormalization(), keras.layers.Flatten()]
    network = keras.Sequential(
        [keras.Input((8, 8, 1)), *steps, keras.layers.Dropout(0.2), keras.layers.Dense(2)]
    )
    model = bl.BayesianModel(network, "categorical", samples=2)
    dataset = Dataset(
        schema=Schema("image", (8, 8, 1), class_names=("down", "across")),
        train=ArrayRows(*pictures(30)),
        validation=ArrayRows(*pictures(30, 30)),
    )
    attach_flag(model, dataset, 0.2, own_score="distance")
    bl.monitoring.Monitor(model, *pictures(120, 60)).save(MONITORS["images"][0])
    return model, pictures(3)[0]


def other_units_and_long_features():
    """A member that answers in another's units, with a flag that counts the length of its features."""
    x = np.random.default_rng(0).normal(size=(60, 2)).astype("float32")
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])
    gaussian = bl.likelihoods.Gaussian(2.0, target_mean=10.0, target_scale=3.0)
    shared = bl.likelihoods.Heteroscedastic(target_mean=8.0, target_scale=5.0)
    model = bl.BayesianModel(WithOwnNoise(network, gaussian, [[8.0], [5.0]]), shared)
    model.predict(x, verbose=0)
    attach_flag(model, read_frame(x, x[:, :1]), 0.2, own_score="distance")
    return model, x[:4] * np.float32([[1], [1], [10], [100]])


def compile_arguments():
    needed = {"ClasswiseCalibrationError": [3]}
    kinds = {name: getattr(bl.metrics, name) for name in bl.metrics.__all__}
    parts = [kind(*needed.get(name, ())) for name, kind in kinds.items() if isinstance(kind, type)]
    parts += [
        bl.shift.JensenShannonConsistency(2.0),
        bl.shift.OutlierExposure(0.3),
        bl.distance.DUQTraining(0.2),
    ]
    parts += [
        bl.variational.FunctionDiversity(0.4),
        bl.variational.WeightDiversity(0.6),
        UnsavedPenalty("mine"),
    ]
    parts += [bl.variational.NoiseContrastivePrior(input_scale=0.5, output_scale=2.0)]
    parts += [
        bl.inference.SGLD(0.01, num_examples=60),
        bl.inference.CyclicalSGHMC(0.01, num_examples=60, cycle_steps=9),
    ]
    lines = (json.dumps(keras.saving.serialize_keras_object(part)) for part in parts)
    Path("compile-arguments.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


def policies(count, first_day, random):
    frame = pd.DataFrame(
        {
            "customer": [f"c{row % 55}" for row in range(count)],
            "date": np.datetime64(first_day) + np.arange(count),
            "town": random.choice(["Oslo", "Lima"], count),
            "age": random.normal(size=count).round(2),
            "serial": (1.7e9 + 50 * random.normal(size=count)).round(1),
            "years": random.uniform(0.5, 2, count).round(1),
        }
    )
    return frame, frame["years"] * np.exp(frame["age"]) * random.gamma(2, 1, count) * (
        random.random(count) < 0.6
    )


def claims():
    """A pickled `auto`, with groups, a time, an exposure and a guarantee, after an update."""

    def tiny(dataset):
        size = _auto_network.size_for(dataset)
        return size._replace(candidates=size.candidates[:1], members=2, hidden_units=(4,), bins=2, steps=20)

    random = np.random.default_rng(0)
    estimator = bl.estimators.BayesianRegressor(
        groups="customer", time="date", exposure="years", random_state=0
    )
    with mock.patch.object(auto, "size_for", tiny):
        estimator.fit(*policies(330, "2020-01-01", random))
    estimator.partial_fit(*policies(60, "2021-01-01", random))
    estimator.calibrate(*policies(40, "2021-04-01", random), level=0.7)
    Path("claims.pickle").write_bytes(pickle.dumps(estimator))
    new = policies(7, "2020-06-01", random)[0].astype({"date": str})
    odd = {"customer": "new", "date": "2023-01-01", "town": "Rome", "age": np.nan, "years": 0.0}
    for row, (column, value) in enumerate(odd.items()):
        new.loc[row, column] = value
    new.to_csv("new-claims.csv", index=False)
    np.savez("claims.npz", **estimator.predict_outputs(pd.read_csv("new-claims.csv")))


def run_folder():
    frame, _ = policies(200, "2020-01-01", np.random.default_rng(1))
    frame = frame[["date", "town", "age"]].assign(
        month=frame["date"].dt.month, returns=np.where(frame["age"] > 0, "yes", "no")
    )
    frame.to_csv("visits.csv", index=False)
    with mock.patch.object(bl.models, "mlp", functools.partial(bl.models.mlp, hidden_units=(4,))):
        run(Settings(data=["visits.csv"], out="run", **RUN))
    for name in "run/.lock", "run/report.html":
        Path(name).unlink()
    with open("predicted.csv", "w") as file, contextlib.redirect_stdout(file):
        assert main(["predict", "run/deterministic", "visits.csv"]) == 0


def checks_of(folder, kind):
    """What a stored monitor says of rows that have moved."""
    path, model = MONITORS[kind]
    monitor = bl.monitoring.Monitor.load(folder / path, keras.models.load_model(folder / model))
    if kind == "table":
        frame = pd.read_csv(folder / "visits.csv")
        check = monitor.update(frame.assign(age=frame["age"] + 3, town="Rome"), frame["returns"])
    else:
        x, y = pictures(120, 200)
        check = monitor.update(3 * x + 1, y)
    return {
        "alarms": list(check.alarms),
        "columns": sorted(check.columns),
        "figures": check.measured | {"estimated": check.estimated["accuracy"]},
    }


MODELS = (distance_scaling, label_shift_and_flags, amounts, origins_and_update, scaled_gp)
MODELS += (laplace_of_probabilities, trend_and_fading, other_units_and_long_features, images)

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):  # So that no path of this machine is stored.
        for make in [globals()[name] for name in sys.argv[2:]] or (
            *MODELS,
            compile_arguments,
            claims,
            run_folder,
        ):
            keras.utils.set_random_seed(0)
            if made := make():
                (model, x), name = made, make.__name__.replace("_", "-")
                model.save(f"{name}.keras")
                np.savez(f"{name}.npz", *keras.tree.flatten(x), **model.predict(x, verbose=0))
        for kind in (kind for kind in MONITORS if Path(MONITORS[kind][0]).exists()):
            Path(f"{kind}-checks.json").write_text(json.dumps(checks_of(Path(), kind)) + "\n")
