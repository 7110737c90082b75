"""A job of the command: it works in the run's folder, and resumes after a kill."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import keras

import bayesian_layers as bl
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import Problem
from bayesian_layers.experiments.devices.strategies import is_chief, require_agreement
from bayesian_layers.experiments.training.adapted_backbone import AdaptedBackbone
from bayesian_layers.experiments.training.checkpoint import Checkpoint
from bayesian_layers.experiments.training.text_model import TextModel
from bayesian_layers.models.backbones.heads import backbone_of, head_of
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.training.progress import say

CHECKPOINTS = "checkpoints"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResumableJob(Job):
    """Checkpoints every epoch of every `fit`. The runner calls the recipe inside the strategy's scope."""

    problem: Problem
    settings: Settings
    pretrained: TextModel | AdaptedBackbone | None = None

    @property
    def folder(self) -> Path:
        """`OUT/METHOD`."""
        return self.settings.folder / self.method

    @property
    def pixel_max(self) -> float | None:
        return self.problem.schema.pixel_max

    def saved(self, method: str) -> bl.BayesianModel | None:
        path = self.settings.folder / method / "model.keras"
        if self.settings.strategy != "default" or not path.exists():
            return None
        model = keras.models.load_model(path)
        return model if backbone_of(model) is None else head_of(model)

    def tell(self, sentence: str) -> None:
        if is_chief(self.strategy):
            say(f"{self.method}  {sentence}")

    def watch(
        self, stage: str, callbacks: Sequence[keras.callbacks.Callback]
    ) -> tuple[list[keras.callbacks.Callback], int]:
        chief, added = is_chief(self.strategy), []
        checkpoint = Checkpoint(self.folder / CHECKPOINTS / f"{stage}.npz", callbacks, writes=chief)
        done = checkpoint.epochs_done
        require_agreement(self.strategy, done, "the checkpoint to resume from")
        if chief and self.settings.tensorboard:
            added.append(
                keras.callbacks.TensorBoard(str(self.folder / "tensorboard" / stage), write_graph=False)
            )
        added.append(checkpoint)
        if self.progress:  # After the checkpoint: an epoch that has been shown has been saved.
            added.append(self.progress)
        if chief and done:
            label = self.method if stage == "fit0" else f"{self.method} {stage.removesuffix('-fit0')}"
            say(f"{label}  resumes after epoch {done} of {self.plan.epochs}")
        return added, done
