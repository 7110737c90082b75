"""Callbacks that choose the epoch to keep, and end training early."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

State = dict[str, np.ndarray]


class KeepBest(keras.callbacks.Callback):
    """Ends training with the weights of the epoch in which the logs' `monitor` was lowest.

    Args:
        patience: training stops this many epochs after that one. With None it runs to the end.
        first_epoch: earlier epochs, counted from 0, are never kept.
        ceiling: given the lowest value so far, the value below which a later epoch is kept instead.
    """

    def __init__(
        self,
        monitor: str,
        patience: int | None = None,
        *,
        first_epoch: int = 0,
        ceiling: Callable[[float], float] = lambda lowest: lowest,
    ) -> None:
        super().__init__()
        self._monitor, self._patience = monitor, patience or math.inf
        self._first_epoch, self._ceiling = first_epoch, ceiling
        self._lowest, self._epoch, self._weights = math.inf, 0, State()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if epoch < self._first_epoch:
            return
        if (value := float(logs[self._monitor])) < self._ceiling(self._lowest):
            self._lowest, self._epoch = min(self._lowest, value), epoch
            self._weights = snapshot(self.model.weights)
        elif epoch - self._epoch >= self._patience:
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        if self._weights:
            assign(self.model.weights, self._weights)

    def get_state(self) -> State:
        return {"lowest": np.asarray(self._lowest), "epoch": np.asarray(self._epoch), **self._weights}

    def set_state(self, state: State) -> None:
        self._lowest, self._epoch = float(state.pop("lowest")), int(state.pop("epoch", 0))
        self._weights = state


class RequireFiniteLoss(keras.callbacks.Callback):
    """Raises as soon as training has diverged."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(loss := float(logs["loss"])):
            raise ValueError(
                f"The loss is not finite ({loss}), so training stopped. Try a lower `learning_rate`, and "
                "look for extreme values in the data."
            )


def snapshot(variables: Sequence[keras.Variable]) -> State:
    return {str(index): np.array(variable.numpy()) for index, variable in enumerate(variables)}


def assign(variables: Sequence[keras.Variable], values: State) -> None:
    for index, variable in enumerate(variables):
        variable.assign(values[str(index)])
