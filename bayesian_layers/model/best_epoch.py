"""The one rule for which epoch's weights are kept, and when training stops."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

State = dict[str, np.ndarray]


class Validator:
    """Scores a model after an epoch: as a whole, or each of several equal groups of its members."""

    def losses(self, model: Any, logs: dict[str, Any]) -> np.ndarray | None:
        """`[groups]`; None for an epoch that is not scored. Groups' `variables` lead with the members."""
        raise NotImplementedError

    def variables(self, model: Any) -> Sequence[keras.Variable]:
        """Those that are kept."""
        return model.weights

    def judged_weights(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """Inside it, the variables hold the values that are to be scored and kept."""
        return contextlib.nullcontext()


class LoggedScore(Validator):
    """Reads a score from Keras's own pass over the validation rows."""

    def __init__(self, name: str) -> None:
        self._name = name

    def losses(self, model: Any, logs: dict[str, Any]) -> np.ndarray:
        return np.array([float(logs[self._name])])


class KeepBest(keras.callbacks.Callback):
    """Ends training with each group's weights of its best epoch.

    That is the last epoch whose loss exceeds the lowest by less than a share, `tolerance`, and a `margin`.

    Args:
        patience: training stops once no group has had such an epoch for so many. None runs them all.
        first_epoch: earlier ones do not count.
    """

    def __init__(
        self,
        validator: Validator,
        *,
        tolerance: float = 0.0,
        margin: float = 0.0,
        patience: int | None = None,
        first_epoch: int = 0,
    ) -> None:
        super().__init__()
        self._validator, self._tolerance, self._margin = validator, tolerance, margin
        self._patience, self._first_epoch = patience or math.inf, first_epoch
        self._lowest, self._epochs, self._weights = np.array([math.inf]), np.array([0]), State()

    def start_from(self, model: Any, loss: float) -> None:
        """Lets the weights from before training compete, with this loss."""
        self._lowest, self._weights = np.fmin(self._lowest, loss), snapshot(self._validator.variables(model))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with self._validator.judged_weights(self.model):
            if (losses := self._validator.losses(self.model, logs)) is None:
                return
            logs.setdefault("val_loss", float(losses.min()))
            if epoch < self._first_epoch:
                return
            if (better := losses < self._lowest * (1 + self._tolerance) + self._margin).any():
                self._keep(better)
        self._lowest, self._epochs = np.fmin(self._lowest, losses), np.where(better, epoch, self._epochs)
        if epoch - self._epochs.max() >= self._patience:
            self.model.stop_training = True

    def _keep(self, groups: np.ndarray) -> None:
        present = snapshot(self._validator.variables(self.model))
        if groups.all() or not self._weights:
            self._weights = present
            return
        for name, values in present.items():
            members = np.repeat(groups, len(values) // len(groups))
            self._weights[name][members] = values[members]

    def on_train_end(self, logs: Any = None) -> None:
        if self._weights:
            assign(self._validator.variables(self.model), self._weights)

    def get_state(self) -> State:
        return {"lowest": self._lowest, "epochs": self._epochs, **self._weights}

    def set_state(self, state: State) -> None:
        epochs = state.pop("epochs", state.pop("epoch", np.array(0)))  # Older checkpoints have one, or none.
        self._lowest, self._epochs, self._weights = np.ravel(state.pop("lowest")), np.ravel(epochs), state


def snapshot(variables: Sequence[keras.Variable]) -> State:
    return {str(index): np.array(variable.numpy()) for index, variable in enumerate(variables)}


def assign(variables: Sequence[keras.Variable], values: State) -> None:
    for index, variable in enumerate(variables):
        variable.assign(values[str(index)])
