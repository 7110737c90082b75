"""Digits as a contextual bandit: guess each image's class, and learn only whether the guess was right."""

from pathlib import Path

import keras
import numpy as np
from _comparison import FIGURES, new_figure, plot_curves, print_table, save, shuffled_digits

import bayesian_layers as bl
from bayesian_layers.decisions import thompson_sample

ROUND = 25  # Guesses between updates.
POLICIES = {"Thompson sampling": None, "greedy": 0.0, "ε-greedy, 0.02": 0.02, "ε-greedy, 0.1": 0.1}
CHANCE = 0.1  # The reward of a blind guess, and so the prior mean.


def pairs(images: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Inputs of the GP. Actions lie many length scales apart, so each has a reward function of its own."""
    return np.column_stack([images, 20 * actions]).astype("float32")


def play(model: bl.BayesianModel, epsilon: float | None, seed: int, rounds: int) -> np.ndarray:
    x, y = shuffled_digits(seed)
    random = np.random.default_rng(seed)
    actions = random.integers(10, size=ROUND)
    for seen in range(ROUND, ROUND * rounds, ROUND):
        model.fit_posterior(pairs(x[:seen], actions), (actions == y[:seen]) - CHANCE)
        options = pairs(np.repeat(x[seen : seen + ROUND], 10, axis=0), np.tile(np.arange(10), ROUND))
        predictive = model.predictive(options, seed=seen)
        if epsilon is None:
            guesses = thompson_sample(predictive, by_row=True, seed=random).reshape(-1, 10).argmax(axis=1)
        else:
            likeliest = np.reshape(predictive.mean, (-1, 10)).argmax(axis=1)
            guesses = np.where(random.random(ROUND) < epsilon, random.integers(10, size=ROUND), likeliest)
        actions = np.concatenate([actions, guesses])
    return np.cumsum(actions != y[: len(actions)])


def main(
    seeds: int = 5, rounds: int = 24, out: Path = FIGURES, policies: tuple[str, ...] = tuple(POLICIES)
) -> dict[str, list]:
    kernel = bl.kernels.RBF(length_scale=2.0, amplitude=0.3, fixed=True)
    layer = bl.gp.ExactGP(capacity=ROUND * rounds, kernel=kernel, mean="zero", num_features=256)
    model = bl.BayesianModel(keras.Sequential([keras.Input((65,)), layer]), bl.likelihoods.Gaussian(0.1))
    regret = {name: [play(model, POLICIES[name], seed, rounds) for seed in range(seeds)] for name in policies}

    totals = {name: [curve[-1] for curve in curves] for name, curves in regret.items()}
    print_table(f"Regret: wrong guesses out of {ROUND * rounds}", totals, 0)
    figure, axis = new_figure()
    plot_curves(
        axis, np.arange(1, ROUND * rounds + 1), regret, xlabel="Guesses", ylabel="Wrong guesses so far"
    )
    save(figure, out / "bandit.png")
    return totals


if __name__ == "__main__":
    main()
