"""What the benchmarks of variational inference share: the digits, two small networks and a table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from _results import markdown
from sklearn.datasets import load_digits

import bayesian_layers as bl

Split = tuple[np.ndarray, np.ndarray]


def splits() -> tuple[Split, Split, Split]:
    """1,077 training, 360 validation and 360 test digits, with pixels from 0 to 1."""
    x, y = load_digits(return_X_y=True)
    train, validation, test = np.split(np.random.default_rng(0).permutation(len(y)), [1077, 1437])
    x = (x / 16).astype("float32")
    return (x[train], y[train]), (x[validation], y[validation]), (x[test], y[test])


def classifier(
    layers: Sequence[keras.Layer], learning_rate: float = 3e-3, **options: Any
) -> bl.BayesianModel:
    model = bl.BayesianModel(keras.Sequential([keras.Input((64,)), *layers]), "categorical")
    model.compile(keras.optimizers.Adam(learning_rate), steps_per_execution=34, **options)
    return model


def fresh_starts(
    model: bl.BayesianModel, layers: Callable[[], list[keras.Layer]], seeds: int
) -> Iterator[int]:
    """Gives `model` new weights and a new optimizer state for each seed, which saves tracing it again."""
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        model.network.set_weights(keras.Sequential([keras.Input((64,)), *layers()]).get_weights())
        for variable in model.optimizer.variables:
            if variable is not model.optimizer.learning_rate:
                variable.assign(keras.ops.zeros_like(variable))
        yield seed


def mlp(dense: type, widths: Sequence[int] = (64,), **options: Any) -> list[keras.Layer]:
    return [*(dense(width, activation="relu", **options) for width in widths), dense(10, **options)]


def convnet(conv: type, dense: type) -> list[keras.Layer]:
    convolutions = [conv(filters, 3, activation="relu") for filters in (8, 16)]
    return [keras.layers.Reshape((8, 8, 1)), *convolutions, keras.layers.Flatten(), dense(10)]


def accuracy_and_nll(predictive: bl.Predictive, y: np.ndarray) -> list[float]:
    return [np.mean(np.argmax(predictive.mean, 1) == y), -np.mean(predictive.log_prob(y))]


def print_table(title: str, columns: Sequence[Any], rows: Mapping[str, Any]) -> None:
    """A Markdown table. A row is one value for each column, or `[seeds, columns]` for mean ± deviation."""

    def cell(seeds: np.ndarray) -> str:
        return f"{np.mean(seeds):.3g}" + (f" ± {np.std(seeds):.1g}" if len(seeds) > 1 else "")

    lines = ([name, *map(cell, np.atleast_2d(values).T)] for name, values in rows.items())
    print(markdown([title, *map(str, columns)], lines))
