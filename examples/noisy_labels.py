"""MNIST from a careless annotator, who takes faint digits for their look-alikes (after Collier et al., 2021).

The labels of the training and validation rows are noisy. The test rows are scored on both kinds of label.
"""

from pathlib import Path

import keras
import numpy as np
from _results import DOCS, formatted, run, write_result
from scipy import stats

import bayesian_layers as bl

LOOK_ALIKE = np.array([6, 7, 8, 5, 9, 3, 0, 1, 2, 4])
MOST_MISTAKES = 0.45  # On the faintest image of a class. The boldest is always labelled rightly.
LIKELIHOODS = {
    "Categorical": lambda: bl.likelihoods.Categorical(),
    "Heteroscedastic": lambda: bl.likelihoods.HeteroscedasticCategorical(),
}
RATES = (0.001, 0.003, 0.01)


def load(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Flat images of 14 by 14 pixels from 0 to 1, and their labels."""
    with np.load(path) as file:
        pixels = file["image"].reshape(-1, 14, 2, 14, 2).mean((2, 4), "float32") / 255
        return pixels.reshape(len(pixels), -1), file["label"].astype(int)


def annotated(x: np.ndarray, y: np.ndarray, random: np.random.Generator) -> np.ndarray:
    faintness = np.zeros(len(y))
    for digit in range(10):
        faintness[y == digit] = stats.rankdata(-x[y == digit].sum(1)) / np.sum(y == digit)
    return np.where(random.random(len(y)) < MOST_MISTAKES * faintness, LOOK_ALIKE[y], y)


def train(likelihood: bl.likelihoods.Likelihood, rate: float, rows: tuple, held_out: tuple) -> tuple:
    """The validation NLL and the model, at its best epoch."""
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    network = keras.Sequential([keras.Input((196,)), *hidden, keras.layers.Dense(likelihood.units(10))])
    model = bl.BayesianModel(network, likelihood, samples=1)
    model.compile(keras.optimizers.Adam(rate), steps_per_execution=20)
    stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    model.fit(*rows, batch_size=100, epochs=40, validation_data=held_out, callbacks=[stop], verbose=0)
    return stop.best, model


def main(data: Path, out: Path = DOCS, rows: int = 10_000, seeds: int = 5) -> dict[str, dict[str, float]]:
    (x, y), (x_test, y_test) = load(data / "mnist_train.npz"), load(data / "mnist_test.npz")
    found, rates = {name: [] for name in LIKELIHOODS}, dict.fromkeys(LIKELIHOODS, RATES)
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        random = np.random.default_rng(seed)
        noisy, noisy_test = annotated(x, y, random), annotated(x_test, y_test, random)
        seen, unseen = np.split(random.permutation(len(y))[: rows + rows // 5], [rows])
        parts = (x[seen], noisy[seen]), (x[unseen], noisy[unseen])
        for name, likelihood in LIKELIHOODS.items():
            trials = {rate: train(likelihood(), rate, *parts) for rate in rates[name]}
            rate = min(trials, key=lambda rate: trials[rate][0])
            rates[name] = (rate,)  # The first seed's validation rows choose it for the others.
            predictive = trials[rate][1].predictive(x_test)
            accuracy = np.mean(np.argmax(predictive.mean, -1) == y_test)
            found[name].append([100 * accuracy, -np.mean(predictive.log_prob(noisy_test))])

    formats = {"Accuracy on true labels, %": ".1f", "NLL of noisy labels": ".3f"}
    gaps = np.subtract(found["Heteroscedastic"], found["Categorical"])
    table = {name: np.mean(values, 0) for name, values in found.items()}
    table |= {"Difference": gaps.mean(0), "Its standard error": stats.sem(gaps)}
    results = {name: dict(zip(formats, values, strict=True)) for name, values in table.items()}
    write_result("noisy_labels", formatted("Likelihood", results, formats), data, out=out)
    return results


if __name__ == "__main__":
    run(main, "a folder with mnist_train.npz and mnist_test.npz, each with the arrays `image` and `label`")
