"""Ensemble members that train side by side, each holding out a fold of the rows."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._draws.members import FixedBlocks
from bayesian_layers.data import ArrayRows
from bayesian_layers.data.splitters import stratified_order
from bayesian_layers.inference._posterior import learned_noise
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.model.best_epoch import Validator


@dataclasses.dataclass(frozen=True)
class Folds:
    """The rows that each member trains on and holds out, both `[groups, members of a group, rows]`.

    Every group holds out the same rows in all.
    """

    trained: np.ndarray
    held: np.ndarray

    @classmethod
    def of(
        cls,
        labels: np.ndarray,
        groups: int,
        size: int,
        random: np.random.Generator,
        shared: int | None = None,
    ) -> "Folds":
        """Cross-validation with `size` folds, cut anew for each group; or `shared` rows that all hold out.

        Args:
            labels: whole numbers, which each fold has in proportion.
        """
        order = stratified_order(labels, random)
        if shared:
            held = np.broadcast_to(order[:shared], (groups, size, shared))
        else:
            pool = order[: len(order) // size * size]
            held = np.stack(
                [pool[stratified_order(labels[pool], random)].reshape(size, -1) for _ in range(groups)]
            )
        trained = [
            [random.permutation(np.delete(np.arange(len(labels)), own)) for own in group] for group in held
        ]
        return cls(np.array(trained), held)

    @classmethod
    def of_subjects(
        cls,
        subjects: np.ndarray,
        groups: int,
        size: int,
        random: np.random.Generator,
        shared: int | None = None,
    ) -> "Folds":
        """Like `of`, but no member trains on any row of a subject that it holds out."""

        def by_subject(rows: np.ndarray) -> np.ndarray:
            return rows[np.argsort(random.permutation(subjects.max() + 1)[subjects[rows]], kind="stable")]

        def others(own: np.ndarray) -> np.ndarray:
            rows = np.flatnonzero(~np.isin(subjects, subjects[own]))
            rows = rows if len(rows) else np.delete(everything, own)  # The fold has a part of each subject.
            return np.resize(random.permutation(rows), len(subjects) - len(own))

        order = by_subject(everything := np.arange(len(subjects)))
        if shared:
            held = np.broadcast_to(order[:shared], (groups, size, shared))
        else:
            pool = order[: len(order) // size * size]
            held = np.stack([by_subject(pool).reshape(size, -1) for _ in range(groups)])
        return cls(np.array([[others(own) for own in group] for group in held]), held)

    @property
    def rows(self) -> np.ndarray:
        """Those that are held out, rising."""
        return np.unique(self.held[0])

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Values laid out as `held` → `[rows, groups, members of a group that held the row out, ...]`."""
        rest, count = values.shape[3:], len(self.rows)
        pairs = zip(values, self.held, strict=True)
        sorted_values = [own.reshape(-1, *rest)[np.argsort(held, None, "stable")] for own, held in pairs]
        return np.stack([own.reshape(count, -1, *rest) for own in sorted_values], 1)


def less_origin(likelihood: Likelihood, y: np.ndarray) -> np.ndarray:
    """Targets as a likelihood's parameters describe them."""
    return y if likelihood.is_classification else np.asarray(y - likelihood.origin, np.float32)


class FoldValidator(Validator):
    """Scores each group of members on its folds, with the optimiser's moving averages of the weights."""

    def __init__(self, rows: ArrayRows, folds: Folds) -> None:
        self._held, self._shape = rows.take(folds.held.ravel()), folds.held.shape
        self._compiled: Any = None

    def score(self, model: Any) -> tuple[np.ndarray, np.ndarray]:
        """The members' present outputs and weighted losses, laid out as the folds' `held`."""
        held, likelihood = self._held, model.likelihood
        y = less_origin(likelihood, held.y)

        def run(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            with FixedBlocks().active():  # Block k of the rows goes to member k.
                outputs = model.network(x, training=False)
            return outputs, -likelihood.log_prob(likelihood.parameters(outputs)[:, None], y)[:, 0]

        self._compiled = self._compiled or tf.function(run, autograph=False)
        outputs, losses = (part.numpy() for part in self._compiled(held.x, y))
        if learned_noise(model) is not None:  # The members share that noise, and it is set afterwards.
            losses = np.sum((outputs - likelihood.standardised(y)) ** 2, -1)
        losses = losses if held.weight is None else losses * held.weight
        return outputs.reshape(*self._shape, -1), losses.reshape(self._shape)

    def losses(self, model: Any, logs: dict[str, Any]) -> np.ndarray:
        return self.score(model)[1].mean((1, 2))

    def variables(self, model: Any) -> Sequence[keras.Variable]:
        return model.network.weights

    @contextlib.contextmanager
    def judged_weights(self, model: Any) -> Iterator[None]:
        weights = model.trainable_weights
        present = [tf.identity(weight.value) for weight in weights]
        model.optimizer.finalize_variable_values(weights)
        yield
        for weight, values in zip(weights, present, strict=True):
            weight.value.assign(values)
