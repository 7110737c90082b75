"""The one rule for which epoch's weights are kept, and when training stops."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from bayesian_layers.training.plan import Plan

State = dict[str, np.ndarray]


class Validator:
    """Scores a model after an epoch: as a whole, or each of several equal groups of its members."""

    def losses(self, model: Any, logs: dict[str, Any]) -> np.ndarray:
        """`[groups]`. With several groups, each of the `variables` must lead with the members."""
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

    That is the last epoch whose loss is within the plan's `tolerance` of the lowest, among those at the KL's
    full weight. Training stops once no group has had one for the plan's `patience`.

    Args:
        is_density: the loss is a density's NLL. That has no zero, and is half the log of a squared error.
    """

    def __init__(self, validator: Validator, plan: Plan, *, is_density: bool = False) -> None:
        super().__init__()
        self._validator, self._plan, self._is_density = validator, plan, is_density
        self._lowest, self._epochs, self._weights = np.array([math.inf]), np.array([0]), State()

    def _ceiling(self) -> np.ndarray:
        tolerance = self._plan.tolerance
        return self._lowest + tolerance / 2 if self._is_density else self._lowest * (1 + tolerance)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with self._validator.judged_weights(self.model):
            losses = self._validator.losses(self.model, logs)
            logs.setdefault("val_loss", float(losses.min()))
            if epoch < self._plan.first_whole_kl_epoch:
                return
            if (better := losses < self._ceiling()).any():
                self._keep(better)
        self._lowest, self._epochs = np.fmin(self._lowest, losses), np.where(better, epoch, self._epochs)
        if epoch - self._epochs.max() >= (self._plan.patience or math.inf):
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
