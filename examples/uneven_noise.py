"""Two small tables whose noise is not one Gaussian, in five-fold cross-validation.

Old Faithful's eruptions are short or long (Azzalini and Bowman, 1990). A motorcycle helmet's acceleration is
quiet before an impact and noisy after it (Silverman, 1985).
"""

import functools
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from _comparison import new_figure, save
from _results import DOCS, formatted, run, write_result
from sklearn.model_selection import KFold

import bayesian_layers as bl

CASES = {
    "Old Faithful": ("geyser.csv", "mixture", "Minutes since the last eruption", "Its duration, in minutes"),
    "Motorcycle": ("mcycle.csv", "heteroscedastic", "Milliseconds after the impact", "Acceleration, in g"),
}


def train(x: np.ndarray, y: np.ndarray, name: str, steps: int) -> bl.BayesianModel:
    likelihood = bl.likelihoods.get(name).scaled_to(y)
    # A wide start makes the hidden units bend all along the input.
    wide = functools.partial(keras.initializers.RandomNormal, stddev=2)
    layers = [
        keras.Input((1,)),
        keras.layers.Normalization(mean=x.mean(), variance=x.var()),
        bl.DenseBatchEnsemble(64, activation="tanh", kernel_initializer=wide(), bias_initializer=wide()),
        bl.DenseBatchEnsemble(likelihood.units(1)),
    ]
    model = bl.BayesianModel(keras.Sequential(layers), likelihood)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, steps)), steps_per_execution=100
    )
    model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(steps), verbose=0)
    return model


def main(data: Path, out: Path = DOCS, steps: int = 600, folds: int = 5) -> dict[str, dict[str, float]]:
    keras.utils.set_random_seed(0)
    results, (figure, axes) = {}, new_figure(len(CASES))
    for axis, (title, (file, better, xlabel, ylabel)) in zip(axes, CASES.items(), strict=True):
        x, y = np.split(np.loadtxt(data / file, "float32", delimiter=",", skiprows=1), 2, 1)
        for name in "gaussian", better:
            crps, nll = bl.metrics.ContinuousRankedProbabilityScore(), bl.metrics.NegativeLogLikelihood()
            for rows, held_out in KFold(folds, shuffle=True, random_state=0).split(x):
                model = train(x[rows], y[rows], name, steps)
                for metric in crps, nll:
                    metric.update_state(y[held_out], model.predictive(x[held_out]))
            results[f"{title}, {name}"] = {"NLL": float(nll.result()), "CRPS": float(crps.result())}
        across, up = (
            np.linspace(x.min(), x.max(), 100),
            np.linspace(1.1 * y.min() - 0.1 * y.max(), 1.1 * y.max(), 150),
        )
        density = model.predictive(across).distribution.prob(np.float32(up)[:, None, None]).numpy()
        axis.contourf(across, up, np.sqrt(density / density.max(0)), 12, cmap="Blues")
        axis.plot(x, y, "k.", markersize=3)
        axis.set(title=f"{title}: {better}", xlabel=xlabel, ylabel=ylabel)
    table = formatted("Data, likelihood", results, {"NLL": ".2f", "CRPS": ".3g"})
    write_result("uneven_noise", table, data, out=out)
    save(figure, out / "images/uneven_noise.png")
    return results


if __name__ == "__main__":
    run(
        main,
        "a folder with geyser.csv and mcycle.csv, from R's MASS: a header, then the input and the target",
    )
