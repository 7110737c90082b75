"""Learn six digits, and answer "none of the above" for the other four, with 5% false alarms."""

from collections import defaultdict
from pathlib import Path

import keras
import numpy as np
from _comparison import FIGURES, new_figure, plot_curves, print_table, save, shuffled_digits

import bayesian_layers as bl
from bayesian_layers.decisions import OpenSet

RATES = (0.01, 0.02, 0.05, 0.1, 0.2)


def plain() -> list[keras.Layer]:
    return [keras.layers.Dense(128, activation="relu"), keras.layers.Dense(6)]


def gp_head() -> list[keras.Layer]:
    hidden = bl.SpectralNormalization(keras.layers.Dense(128, activation="relu"))
    return [hidden, bl.RandomFeatureGaussianProcess(6)]


def main(seeds: int = 5, epochs: int = 30, out: Path = FIGURES) -> dict[str, list]:
    caught, alarms = defaultdict(list), defaultdict(list)
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        x, digit = shuffled_digits(seed)
        y = np.random.permutation(10)[digit]  # Each seed holds out other digits: those numbered 6 to 9.
        train, validation, test = np.split(np.flatnonzero(y < 6), [600, 840])
        for name, layers, score in (
            ("plain network, confidence", plain, "confidence"),
            ("SNGP, mutual information", gp_head, "mutual_information"),
        ):
            model = bl.BayesianModel(keras.Sequential([keras.Input((64,)), *layers()]), "categorical")
            model.compile("adam")
            model.fit(x[train], y[train], epochs=epochs, verbose=0)
            held_out, known, unknown = (model.predictive(x[rows]) for rows in (validation, test, y >= 6))
            rules = [OpenSet.fit(held_out, false_alarm_rate=rate, score=score) for rate in RATES]
            caught[name].append([1 - np.mean(rule.outputs(unknown)["known"]) for rule in rules])
            alarms[name].append(1 - np.mean(rules[2].outputs(known)["known"]))

    results = {name: [curve[2] for curve in curves] for name, curves in caught.items()}
    print_table("Share of unknown digits rejected, at a false-alarm rate of 0.05", results)
    print_table("Share of known test digits rejected", alarms)
    figure, axis = new_figure()
    plot_curves(axis, RATES, caught, xlabel="Chosen false-alarm rate", ylabel="Unknown digits rejected")
    save(figure, out / "open_set.png")
    return results


if __name__ == "__main__":
    main()
