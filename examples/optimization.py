"""Minimise two standard test functions in a few dozen evaluations, against random search."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from _comparison import FIGURES, new_figure, plot_curves, print_table, save

from bayesian_layers.decisions import BayesianOptimizer

# Hartmann's six-dimensional function is four Gaussian wells (Dixon and Szegő 1978).
DEPTHS = np.array([1.0, 1.2, 3.0, 3.2])
SHARPNESS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def hartmann(x: np.ndarray) -> float:
    return -DEPTHS @ np.exp(-np.sum(SHARPNESS * (x - CENTRES) ** 2, axis=1))


def branin(x: np.ndarray) -> float:
    valley = x[1] - 5.1 / (4 * np.pi**2) * x[0] ** 2 + 5 / np.pi * x[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10


# The function, its bounds and its published minimum.
PROBLEMS = {
    "Branin": (branin, [(-5, 10), (0, 15)], 0.397887),
    "Hartmann-6": (hartmann, [(0, 1)] * 6, -3.32237),
}


def main(
    seeds: int = 5,
    evaluations: int = 40,
    acquisition: str = "ei",
    out: Path = FIGURES,
    problems: tuple[str, ...] = tuple(PROBLEMS),
) -> dict[str, list]:
    figure, axes = new_figure(len(problems))
    results = {}
    for axis, name in zip(np.atleast_1d(axes), problems, strict=True):
        function, bounds, minimum = PROBLEMS[name]
        gaps = defaultdict(list)
        for seed in range(seeds):
            optimizer = BayesianOptimizer(bounds, acquisition=acquisition, seed=seed)
            for _ in range(evaluations):
                x = optimizer.ask()
                optimizer.tell(x, function(x))
            guesses = np.random.default_rng(seed).uniform(*np.transpose(bounds), (evaluations, len(bounds)))
            gaps[f"GP, {acquisition}"].append(np.minimum.accumulate(optimizer.y) - minimum)
            gaps["random search"].append(np.minimum.accumulate([function(x) for x in guesses]) - minimum)
        results |= {f"{name}: {method}": [curve[-1] for curve in curves] for method, curves in gaps.items()}
        labels = {"title": name, "xlabel": "Evaluations", "ylabel": "Best value, less the minimum"}
        plot_curves(axis, np.arange(1, evaluations + 1), gaps, yscale="log", **labels)
    print_table(f"Distance from the minimum after {evaluations} evaluations", results, 4)
    save(figure, out / "optimization.png")
    return results


if __name__ == "__main__":
    main()
