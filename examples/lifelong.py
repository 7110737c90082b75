"""Split digits: learn 0/1, 2/3, 4/5, 6/7 and 8/9 in turn, never seeing an earlier task's images again.

Every method is told which task an image belongs to, and has output weights for each task.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
from _comparison import FIGURES, new_figure, plot_curves, print_table, save, shuffled_digits

import bayesian_layers as bl
from bayesian_layers.decisions import TaskEnsemble

Task = tuple[np.ndarray, np.ndarray]
Predictor = Callable[[int, np.ndarray], np.ndarray]  # (task, images) -> probability of the odd digit
RATE, WIDTH = 0.01, 32
KL_WEIGHT = 0.01  # At 1, so few rows cannot outweigh the prior, and the network underfits every task.


def with_heads(tasks: list[Task], epochs: int, *, variational: bool) -> Iterator[Predictor]:
    """Shared hidden layers and one output for each task: fine-tuning, or variational continual learning."""
    priors = {
        "prior": "previous",
        "bias_prior": "previous",
        "bias_posterior": "normal",
        "kl_weight": KL_WEIGHT,
    }
    dense = (
        functools.partial(bl.DenseLocalReparameterization, **priors) if variational else keras.layers.Dense
    )
    image, which = keras.Input((64,)), keras.Input((5,))
    logits = dense(5)(dense(WIDTH, activation="relu")(dense(WIDTH, activation="relu")(image)))
    model = bl.BayesianModel(
        keras.Model([image, which], keras.layers.Dot(axes=1)([logits, which])), "bernoulli"
    )
    model.compile(keras.optimizers.Adam(RATE), steps_per_execution=8)

    def inputs(task: int, x: np.ndarray) -> list[np.ndarray]:
        return [x, np.eye(5)[np.full(len(x), task)]]

    for task, (x, y) in enumerate(tasks):
        model.fit(inputs(task, x), y, epochs=epochs, verbose=0)
        if variational:
            bl.variational.posterior_to_prior(model)
        yield lambda task, x: model.predict(inputs(task, x), verbose=0)["mean"][:, 0]


def with_members(tasks: list[Task], epochs: int) -> Iterator[Predictor]:
    hidden = [bl.DenseBatchEnsemble(WIDTH, ensemble_size=5, activation="relu") for _ in range(2)]
    network = keras.Sequential([keras.Input((64,)), *hidden, bl.DenseBatchEnsemble(1, ensemble_size=5)])
    bl.set_stochastic(network, False)  # A bare ensemble then gives member k the k-th block of the rows.
    ensemble = TaskEnsemble(network, "bernoulli")
    for x, y in tasks:
        ensemble.learn(x, y, optimizer=keras.optimizers.Adam(RATE), epochs=epochs, verbose=0)
        yield lambda task, x: keras.ops.sigmoid(network(np.tile(x, (5, 1)))).numpy().reshape(5, -1)[task]


def main(seeds: int = 5, epochs: int = 20, tasks: int = 5, out: Path = FIGURES) -> dict[str, list]:
    curves, forgetting = defaultdict(list), defaultdict(list)
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        x, y = shuffled_digits(seed)
        pairs = [(x[y // 2 == task], y[y // 2 == task] % 2) for task in range(tasks)]
        train, test = ([(x[rows], y[rows]) for x, y in pairs] for rows in (slice(256), slice(256, None)))
        for name, stages in {
            "fine-tuning": with_heads(train, epochs, variational=False),
            "variational continual learning": with_heads(train, epochs, variational=True),
            "a BatchEnsemble member each": with_members(train, epochs),
        }.items():
            scores = [
                [np.mean((predict(task, x) > 0.5) == y) for task, (x, y) in enumerate(test[: learned + 1])]
                for learned, predict in enumerate(stages)
            ]
            curves[name].append([np.mean(row) for row in scores])
            forgetting[name].append(np.mean([scores[t][t] - scores[-1][t] for t in range(tasks - 1)]))

    final = {name: [curve[-1] for curve in values] for name, values in curves.items()}
    print_table("Mean test accuracy over all tasks, after the last", final)
    print_table("Forgetting: accuracy on a task when it was learned, less that at the end", forgetting)
    figure, axis = new_figure()
    plot_curves(axis, range(1, tasks + 1), curves, xlabel="Tasks learned", ylabel="Mean accuracy on them")
    save(figure, out / "lifelong.png")
    return final


if __name__ == "__main__":
    main()
