"""Trains a method in the run's folder, so that it resumes after a kill."""

import math
from collections.abc import Sequence
from pathlib import Path

import keras
import tensorflow as tf

from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.devices.strategies import is_chief, require_agreement
from bayesian_layers.experiments.running.checkpoint import Checkpoint
from bayesian_layers.experiments.running.damage import model_damage
from bayesian_layers.experiments.running.folder import MODEL
from bayesian_layers.model import BayesianModel
from bayesian_layers.models.backbones.heads import backbone_of, head_of
from bayesian_layers.training.loop.progress import say
from bayesian_layers.training.workspace import Workspace

CHECKPOINTS = "checkpoints"


class MethodFolder(Workspace):
    """`OUT/METHOD`. It gets a checkpoint of each `fit` after every epoch."""

    def __init__(
        self, settings: Settings, method: str, strategy: tf.distribute.Strategy | None = None
    ) -> None:
        strategy = strategy or tf.distribute.get_strategy()
        super().__init__(strategy=strategy, quiet_seconds=0 if is_chief(strategy) else math.inf)
        self.settings, self.method = settings, method
        self._checkpoint: Checkpoint | None = None

    @property
    def path(self) -> Path:
        return self.settings.folder / self.method

    def saved(self, method: str) -> BayesianModel | None:
        path = self.settings.folder / method / MODEL
        if self.settings.strategy != "default" or not path.exists() or model_damage(path):
            return None
        model = keras.models.load_model(path)
        model.detach()  # Its conformal bound was no part of training.
        return model if backbone_of(model) is None else head_of(model)

    def resume(
        self, fit_name: str, callbacks: Sequence[keras.callbacks.Callback], epochs: int
    ) -> tuple[list[keras.callbacks.Callback], int]:
        chief, added = is_chief(self.strategy), []
        self._checkpoint = Checkpoint(self.path / CHECKPOINTS / f"{fit_name}.npz", callbacks, writes=chief)
        done = self._checkpoint.epochs_done
        require_agreement(self.strategy, done, "the checkpoint to resume from")
        if chief and self.settings.tensorboard:
            added.append(
                keras.callbacks.TensorBoard(str(self.path / "tensorboard" / fit_name), write_graph=False)
            )
        if chief and done:
            label = self.method if fit_name == "fit0" else f"{self.method} {fit_name.removesuffix('-fit0')}"
            say(f"{label}  resumes after epoch {done} of {epochs}")
        return [*added, self._checkpoint], done

    def advice_on_divergence(self) -> str:
        advice, last = (
            "Try a lower --learning-rate with a new --out, and look for extreme values in the data.",
            self._checkpoint,
        )
        if last and last.epochs_done:
            return f"The checkpoint of epoch {last.epochs_done} is kept at {last.path}. {advice}"
        return advice
