"""Checkpoints: all the state needed to resume training, in one file that is replaced atomically."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from bayesian_layers._files import atomic_path
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.running.damage import archive_damage
from bayesian_layers.model.best_epoch import State, assign, snapshot
from bayesian_layers.training.loop.progress import say


class Checkpoint(keras.callbacks.Callback):
    """Restores the saved state when training begins, and saves it after each epoch. List it last.

    The state is the epoch, the model's variables (noise generators and KL weights among them), the
    optimiser's, and that of each callback with `get_state()` and `set_state(state)`.

    Attributes:
        epochs_done: the `initial_epoch` to give `fit`.
    """

    def __init__(self, path: Path, callbacks: Sequence[Any] = (), *, writes: bool = True) -> None:
        super().__init__()
        self.path, self._writes = path, writes
        self._stateful = [callback for callback in callbacks if hasattr(callback, "get_state")]
        self._saved = self._read() if path.exists() else {}
        self.epochs_done = int(self._saved.get("epochs_done", 0))

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._saved:
            return
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        for name, variables in self._variables().items():
            values = _section(self._saved, name)
            if [value.shape for value in values.values()] != [tuple(v.shape) for v in variables]:
                raise RunError(
                    f"{self.path} does not fit this model; another version may have written it. "
                    "Delete it to train this method again."
                )
            assign(variables, values)
        for index, callback in enumerate(self._stateful):
            callback.set_state(_section(self._saved, f"callback{index}"))
        self._saved = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        sections = {name: snapshot(variables) for name, variables in self._variables().items()}
        sections |= {f"callback{index}": c.get_state() for index, c in enumerate(self._stateful)}
        self.epochs_done = epoch + 1
        if self._writes:
            state: dict[str, Any] = {
                f"{name}/{key}": value for name, part in sections.items() for key, value in part.items()
            }
            with atomic_path(self.path) as scratch:
                np.savez(scratch, epochs_done=self.epochs_done, **state)

    def _variables(self) -> dict[str, list[keras.Variable]]:
        return {"model": self.model.variables, "optimizer": self.model.optimizer.variables}

    def _read(self) -> State:
        """Nothing, if the file is damaged. The first epoch then replaces it."""
        if damage := archive_damage(self.path, ["epochs_done.npy"]):
            if self._writes:
                say(f"{self.path} is damaged: {damage}. This training starts again.")
            return {}
        with np.load(self.path) as file:
            return dict(file)


def _section(state: State, name: str) -> State:
    return {key.partition("/")[2]: value for key, value in state.items() if key.startswith(f"{name}/")}
