"""What one method is trained on, and how: the data, the settings, the plan, the seed and the devices."""

import dataclasses
import math
from pathlib import Path

import tensorflow as tf

from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import Problem, Split
from bayesian_layers.experiments.training import batches
from bayesian_layers.experiments.training.plan import Plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """The part of a `Job` that the training loop reads."""

    method: str
    problem: Problem
    settings: Settings
    plan: Plan
    seed: int
    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)

    @property
    def folder(self) -> Path:
        """`OUT/METHOD`."""
        return self.settings.folder / self.method


def ordered_batches(
    setup: TrainingSetup, split: Split, *, static: bool = False, keep_mean: bool = False
) -> tf.data.Dataset:
    """One pass over `split`, without shuffling or augmentation.

    Args:
        static: pads the last batch to full size with rows of weight 0, as a TPU needs.
        keep_mean: with `static`, raises the real rows' weights so that the padding does not lower a mean.
    """
    size = setup.plan.batch_size
    if setup.settings.architecture == "mlp" and not static:
        size = max(size, 512)
    dataset = split.dataset(size)
    if static:
        padded_rows = math.ceil(split.rows / size) * size
        dataset = batches.filled(dataset, size, padded_rows / split.rows if keep_mean else 1)
    return batches.sharded(dataset)
