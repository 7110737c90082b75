"""Let the model choose which digits get labelled, ten at a time."""

from collections import defaultdict
from pathlib import Path

import keras
import numpy as np
from _comparison import FIGURES, new_figure, plot_curves, print_table, save, shuffled_digits

import bayesian_layers as bl
from bayesian_layers.decisions import select_rows

STEP = 10
METHODS = ("entropy", "bald", "batch-bald")


def learning_curve(model: bl.BayesianModel, method: str, seed: int, counts: range) -> list[float]:
    x, y = shuffled_digits(seed)
    labelled, pool, test = np.split(np.arange(len(y)), [counts[0], 1200])
    accuracies = []
    for count in counts:
        rows = np.resize(labelled, 32 * 100)  # A hundred more steps, however few the labels.
        model.fit(x[rows], y[rows], verbose=0)
        accuracies.append(np.mean(model.predict(x[test], verbose=0)["mean"].argmax(axis=1) == y[test]))
        if method == "random":
            chosen = np.arange(STEP)  # The pool is in random order.
        else:
            chosen = select_rows(model.iter_predictive(x[pool], seed=count), STEP, method=method)
        labelled, pool = np.concatenate([labelled, pool[chosen]]), np.delete(pool, chosen)
    return accuracies


def main(
    seeds: int = 5, labels: int = 250, out: Path = FIGURES, methods: tuple[str, ...] = METHODS
) -> dict[str, list]:
    counts, curves = range(2 * STEP, labels + 1, STEP), defaultdict(list)
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        hidden = keras.layers.Dense(128, activation="relu")
        network = keras.Sequential([keras.Input((64,)), hidden, bl.MCDropout(0.5), keras.layers.Dense(10)])
        model = bl.BayesianModel(network, "categorical", samples=64)
        model.compile(keras.optimizers.Adam(0.003), steps_per_execution=50)
        model.optimizer.build(model.trainable_variables)
        start = [(variable, variable.numpy()) for variable in [*model.weights, *model.optimizer.variables]]
        for method in ("random", *methods):
            for variable, value in start:  # Every method starts from the same weights and labels.
                variable.assign(value)
            curves[method].append(learning_curve(model, method, seed, counts))

    goals = np.array(curves["random"])[:, -1:]
    needed = {}
    for method in methods:
        reached = np.array(curves[method]) >= goals
        needed[method] = np.where(
            reached.any(axis=1), np.array(counts)[reached.argmax(axis=1)], np.nan
        ).tolist()
    final = {method: [curve[-1] for curve in values] for method, values in curves.items()}
    print_table(f"Test accuracy with {counts[-1]} labels", final)
    print_table(
        f"Labels needed to match random sampling's accuracy with {counts[-1]} (nan: never)", needed, 0
    )
    figure, axis = new_figure()
    plot_curves(axis, counts, curves, xlabel="Labels", ylabel="Test accuracy")
    save(figure, out / "active_learning.png")
    return final


if __name__ == "__main__":
    main()
