"""Hourly bike rentals (Fanaee-T and Gama, 2013) under three likelihoods. The last fifth in time is tested."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
from _comparison import new_figure, save
from _results import DOCS, formatted, run, write_result

import bayesian_layers as bl

LIKELIHOODS = ("gaussian", "poisson", "negative-binomial")


def read(path: Path, with_year: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The calendar and the weather, and the count, in time order."""
    table = pd.read_csv(path)
    categories = pd.get_dummies(table[["hr", "weekday", "season", "weathersit"]].astype(str))
    numbers = table[["yr"] * with_year + ["holiday", "workingday", "temp", "atemp", "hum", "windspeed"]]
    return np.c_[categories, numbers].astype("float32"), table["cnt"].to_numpy()


def train(x: np.ndarray, y: np.ndarray, name: str, epochs: int = 12) -> bl.BayesianModel:
    keras.utils.set_random_seed(0)
    likelihood = bl.likelihoods.get(name).scaled_to(y)
    hidden = [layer for _ in range(2) for layer in (keras.layers.Dense(128, "relu"), bl.MCDropout(0.1))]
    network = keras.Sequential([keras.Input(x.shape[1:]), *hidden, keras.layers.Dense(likelihood.units(1))])
    model = bl.BayesianModel(network, likelihood, samples=16)
    rate = keras.optimizers.schedules.CosineDecay(0.003, epochs * len(x) / 128)
    model.compile(keras.optimizers.Adam(rate), jit_compile=True, steps_per_execution=25)
    model.fit(x, y, batch_size=128, epochs=epochs, verbose=0)
    return model


def main(data: Path, out: Path = DOCS, epochs: int = 12) -> dict[str, dict[str, float]]:
    x, y = read(data)
    cut, results = int(0.8 * len(y)), {}
    figure, axes = new_figure(len(LIKELIHOODS))
    for axis, name in zip(axes, LIKELIHOODS, strict=True):
        predictive, target = train(x[:cut], y[:cut], name, epochs).predictive(x[cut:]), y[cut:]
        lower, upper = (np.ravel(bound) for bound in predictive.interval(0.9))
        results[name] = {
            "CRPS": float(bl.metrics.ContinuousRankedProbabilityScore()(target, predictive)),
            "NLL": -float(np.mean(predictive.log_prob(target))),
            "90% coverage": np.mean((lower <= target) & (target <= upper)),
            "Negative lower bounds": np.mean(lower < 0),
        }
        axis.fill_between(range(72), lower[:72], upper[:72], alpha=0.3, label="90% interval")
        axis.plot(target[:72], "k.", markersize=3, label="rentals")
        axis.set(title=name, xlabel="Hours after training ends", ylim=(-80, 1050))
    axes[0].legend()
    formats = {"CRPS": ".1f", "NLL": ".2f", "90% coverage": ".1%", "Negative lower bounds": ".1%"}
    write_result("bike_counts", formatted("Likelihood", results, formats), data, out=out)
    save(figure, out / "images/bike_counts.png")
    return results


if __name__ == "__main__":
    run(main, "hour.csv of the UCI Bike Sharing data set")
