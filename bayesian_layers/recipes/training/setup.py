"""What one method is trained on, and how: the data, the settings, the plan, the seed and the devices."""

import dataclasses
import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from bayesian_layers import likelihoods
from bayesian_layers.recipes.data import TrainingData
from bayesian_layers.recipes.options import TrainingOptions
from bayesian_layers.recipes.splits import Split
from bayesian_layers.recipes.training import batches
from bayesian_layers.recipes.training.plan import Plan
from bayesian_layers.recipes.training.progress import Progress
from bayesian_layers.recipes.training.stopping import RequireFiniteLoss


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """The part of a `Job` that the training loop reads.

    Attributes:
        progress: follows every `fit` of the method. None shows nothing.
    """

    method: str
    problem: TrainingData
    settings: TrainingOptions
    plan: Plan
    seed: int
    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)
    progress: Progress | None = None

    @property
    def pixel_max(self) -> float | None:
        """The brightest possible pixel, for images."""
        return None

    def likelihood(self) -> likelihoods.Likelihood:
        """A new copy of the chosen likelihood, in the targets' units. By default categorical or Gaussian."""
        chosen = self._chosen_likelihood()
        return chosen.scaled_to(self.problem.train.targets() if not chosen.is_classification else None)

    def _chosen_likelihood(self) -> likelihoods.Likelihood:
        if self.problem.task == "classification":
            default = "heteroscedastic-categorical" if self.settings.heteroscedastic else "categorical"
        else:
            default = "heteroscedastic" if self.settings.heteroscedastic else "gaussian"
        return likelihoods.get(self.settings.likelihood or default)

    @property
    def names_likelihood(self) -> bool:
        """Whether the user has chosen the likelihood."""
        return self.settings.likelihood is not None or self.settings.heteroscedastic

    @property
    def width(self) -> int:
        """Of the network's last layer."""
        return self._chosen_likelihood().units(self.problem.num_outputs)

    @property
    def learns_one_noise(self) -> bool:
        """Whether the likelihood has a noise, shared by all rows, to set from the validation rows."""
        chosen = self._chosen_likelihood()
        return isinstance(chosen, likelihoods.Gaussian) and chosen.given_scale is None

    def watch(
        self, stage: str, callbacks: Sequence[keras.callbacks.Callback]
    ) -> tuple[list[keras.callbacks.Callback], int]:
        """The callbacks that follow those of one `fit`, and the epoch at which it starts."""
        return [RequireFiniteLoss(), *([self.progress] if self.progress else [])], 0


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
    return batches.sharded(batches.without_tuning(dataset) if setup.problem.is_table else dataset)
