"""Ensemble members that train side by side, each on rows of its own."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers.inference._posterior import learned_noise
from bayesian_layers.recipes.splits import ArraySplit, Split, stratified_order
from bayesian_layers.recipes.training.stopping import State, assign, snapshot


class MemberRows(Split):
    """For `split_batch`: block k of each batch holds rows of member k.

    Args:
        places: `[members, rows of each]`, in `source`. Each member's should be in an order of its own.
        drawn: how many rows each member sees in one pass. They are repeated if it has fewer.
    """

    def __init__(self, source: ArraySplit, places: np.ndarray, drawn: int) -> None:
        self.source, self.places, self._drawn = source, tf.constant(places, tf.int32), drawn
        self.rows = len(places) * drawn

    def dataset(
        self, batch_size: int | None = None, *, seed: int | tf.Tensor | None = None
    ) -> tf.data.Dataset:
        members, own = self.places.shape
        size, order = (batch_size or members) // members, tf.range(-(-self._drawn // own) * own) % own
        if seed is not None:
            order = tf.random.experimental.stateless_shuffle(order, tf.stack([tf.cast(seed, tf.int64), 0]))

        @tf.autograph.experimental.do_not_convert
        def batch(start: tf.Tensor) -> Any:
            return self.source.gather(
                tf.reshape(tf.gather(self.places, order[start : start + size], axis=1), [-1])
            )

        return tf.data.Dataset.range(0, self._drawn, size).map(batch)

    def arrays(self, limit: int | None = None) -> tuple[Any, np.ndarray]:
        return self.source.arrays(limit)

    def targets(self) -> np.ndarray:
        return self.source.targets()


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


class KeepBestOfEachGroup(keras.callbacks.Callback):
    """Ends training with each group's weights of the epoch in which its members did best on their folds.

    It adds `val_loss` to the logs, and stops training once no group has improved for `patience` epochs.
    It judges and keeps the optimiser's moving averages. Every weight must lead with the members.
    """

    def __init__(self, source: ArraySplit, folds: Folds, patience: int) -> None:
        super().__init__()
        self._held, self._shape, self._patience = source.take(folds.held.ravel()), folds.held.shape, patience
        self._lowest, self._epochs = np.full(len(folds.held), np.inf), np.zeros(len(folds.held), int)
        self._weights = State()

    def score(self) -> tuple[np.ndarray, np.ndarray]:
        """The members' present outputs and weighted losses, laid out as the folds' `held`."""
        held, likelihood = self._held, self.model.likelihood
        outputs = self.model.network(held.x, training=False)
        parameters = likelihood.parameters(outputs)[:, None]
        if learned_noise(self.model) is None:
            losses = -likelihood.log_prob(parameters, tf.constant(held.y)).numpy()[:, 0]
        else:  # The members share that noise, and it is set afterwards.
            losses = np.sum((outputs.numpy() - likelihood.standardised(held.y)) ** 2, -1)
        losses = losses if held.weight is None else losses * held.weight
        return outputs.numpy().reshape(*self._shape, -1), losses.reshape(self._shape)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        averages = keras.callbacks.SwapEMAWeights()
        averages.set_model(self.model)
        averages.on_test_begin()
        losses, weights = self.score()[1].mean((1, 2)), snapshot(self.model.network.weights)
        averages.on_test_end()
        better = losses < self._lowest
        self._lowest[better], self._epochs[better] = losses[better], epoch
        members = np.repeat(better, self._shape[1])
        for name, values in weights.items():
            self._weights.setdefault(name, values)[members] = values[members]
        logs["val_loss"] = float(losses.min())
        if epoch - self._epochs.max() >= self._patience:
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        assign(self.model.network.weights, self._weights)

    def get_state(self) -> State:
        return {"lowest": self._lowest, "epochs": self._epochs, **self._weights}

    def set_state(self, state: State) -> None:
        self._lowest, self._epochs, self._weights = state.pop("lowest"), state.pop("epochs"), state
