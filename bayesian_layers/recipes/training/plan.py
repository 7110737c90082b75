"""A method's training schedule: defaults from the size of the data, overridden by the flags."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from bayesian_layers.recipes.options import TrainingOptions

_MOST_EPOCHS = 20  # On small data an epoch is several passes, to save on validation and checkpoints.
_MOST_STEPS = 50_000
_REGRESSION_STEPS = 6000  # Regression error keeps falling long after a classifier has converged.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """One method's training schedule. Its durations and milestones are fractions of the total steps.

    Attributes:
        epochs: how many times it validates and checkpoints.
        steps_per_epoch: a whole number of passes over the training rows.
        batch_size: distinct rows in a step, over all replicas.
        learning_rate: the peak, reached linearly after `warmup`.
        milestones: the rate is multiplied by 0.2 at each; without any, it follows a cosine to zero.
        momentum: Nesterov SGD with this momentum; None for AdamW.
        weight_decay: AdamW's decoupled decay, of kernels that no prior shrinks; or each member's, as
            `[members, 1, 1]`.
        beta_2: AdamW's.
        averaged: AdamW also keeps a moving average of the weights, over about this time.
        l2: adds `l2 * sum(w ** 2)` to the loss, over the weights whose role is in `l2_roles`.
        fast_rate: multiplies the rate of ensemble members' own weights.
        head_rate: multiplies the rate of the last layer, which is new where the others are pretrained.
        kl_annealing: the KL's weight rises linearly from 0 over this time.
        random_signs: ensemble members' factors start at +1 or -1.
        crop_and_flip: pads images by two pixels a side, crops them back at random, and mirrors half.
        input_noise: the standard deviation of the noise that is added to each column in training.
        keep_best: ends with the best epoch on the validation rows, of those at the KL's full weight.
        tolerance: a later epoch counts as the best if its error is within this share of the lowest.
        patience: stops this many epochs after the best one; None runs them all.
        validation_samples: draws in each epoch's validation; enough to rank epochs.
        xla: whether to compile the training step; by default, for a small network with many steps.
        model_options: further arguments of the architecture's builder.
        method_options: options of the method's layer factory.
    """

    epochs: int
    steps_per_epoch: int = 0
    batch_size: int
    learning_rate: float
    warmup: float = 0.02
    milestones: tuple[float, ...] = ()
    momentum: float | None = None
    clip_norm: float | None = None
    weight_decay: Any = 0.01
    beta_2: float = 0.999
    averaged: float = 0.0
    l2: float = 0.0
    l2_roles: tuple[str, ...] = ("kernel", "bias", "normalization")
    fast_rate: float = 1.0
    head_rate: float = 1.0
    kl_annealing: float = 0.0
    random_signs: bool = False
    crop_and_flip: bool = False
    input_noise: tuple[float, ...] = ()
    keep_best: bool = True
    tolerance: float = 0.0
    patience: int | None = None
    validation_samples: int = 4
    xla: bool | None = None
    model_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    method_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def first_whole_kl_epoch(self) -> int:
        """The first epoch, counted from 0, that ends with the KL at its full weight."""
        return max(math.ceil(self.kl_annealing * self.epochs) - 1, 0)


# For each architecture: the fewest steps, and the plan for data large enough to give them.
_DEFAULTS = {
    "mlp": (2000, Plan(epochs=10, batch_size=64, learning_rate=5e-3, validation_samples=8)),
    "lenet": (
        2000,
        Plan(epochs=5, batch_size=128, learning_rate=3e-3, weight_decay=0.1, model_options={"dropout": 0.15}),
    ),
    "wrn": (2000, Plan(epochs=20, batch_size=64, learning_rate=1e-2, weight_decay=0.05)),
    "bert": (
        200,
        Plan(
            epochs=3,
            batch_size=64,
            learning_rate=2e-4,
            head_rate=10.0,
            warmup=0.1,
            clip_norm=1.0,
            validation_samples=1,
        ),
    ),
}


def default_plan(
    settings: TrainingOptions, rows: int, replicas: int = 1, task: str = "classification"
) -> Plan:
    """The plan for `rows` training rows: a small table gets many passes, and a huge one few."""
    fewest_steps, plan = _DEFAULTS[settings.architecture]
    if task == "regression" and settings.architecture == "mlp":
        fewest_steps, plan = _REGRESSION_STEPS, dataclasses.replace(plan, weight_decay=0.05)
    plan = fit_to_rows(plan, settings, rows, replicas)
    if settings.epochs:
        return plan
    steps_per_pass = plan.steps_per_epoch
    steps_per_epoch = steps_per_pass * math.ceil(fewest_steps / _MOST_EPOCHS / steps_per_pass)
    steps = max(fewest_steps, min(plan.steps, _MOST_STEPS))
    return dataclasses.replace(
        plan, epochs=math.ceil(steps / steps_per_epoch), steps_per_epoch=steps_per_epoch
    )


def fit_to_rows(plan: Plan, settings: TrainingOptions, rows: int, replicas: int) -> Plan:
    """Applies the flags to `plan`, and sets an epoch to one pass over `rows` in full batches."""
    batch_size = settings.batch_size or plan.batch_size
    if batch_size > rows:
        batch_size = rows - rows % replicas
    if batch_size < replicas or (settings.strategy == "tpu" and batch_size % replicas):
        raise ValueError(
            f"Expected a batch that gives each of the {replicas} replicas some rows, and on a TPU equally "
            f"many; got {batch_size} of {rows} training rows. Set --batch-size to a multiple of {replicas}."
        )
    return dataclasses.replace(
        plan,
        epochs=settings.epochs or plan.epochs,
        steps_per_epoch=rows // batch_size,
        batch_size=batch_size,
        learning_rate=settings.learning_rate or plan.learning_rate,
        crop_and_flip=settings.crop_and_flip or plan.crop_and_flip,
    )
