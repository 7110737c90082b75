"""How one method is trained, and the reason for each part of that."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """All that the loop and a method read. Durations and milestones are fractions of the total steps.

    Attributes:
        epochs: how many times it validates and checkpoints.
        steps_per_epoch: usually a whole number of passes over the training rows.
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
        kl_weight: multiplies each layer's own.
        kl_annealing: the KL's weight rises linearly from 0 over this time.
        random_signs: ensemble members' factors start at +1 or -1.
        crop_and_flip: pads images by two pixels a side, crops them back at random, and mirrors half.
        input_noise: the standard deviation of the noise that is added to each column in training.
        keep_best: ends with the best epoch on the validation rows, of those at the KL's full weight.
        tolerance: a later epoch counts as the best if its error is within this share of the lowest.
        patience: stops this many epochs after the best one; None runs them all.
        validation_samples: draws in each epoch's validation; enough to rank epochs.
        validation_batch_size: the least size of a batch that is only read.
        xla_from_steps: a `fit` of at least so many steps is compiled by XLA, many steps at a time.
        static_shapes: every batch has the same shape, as a TPU needs.
        model_options: further arguments of the architecture's builder.
        factory_options: options of the method's layer factory.
        own: what only the method itself reads.
    """

    epochs: int = 1
    steps_per_epoch: int = 1
    batch_size: int = 64
    learning_rate: float = 1e-3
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
    likelihood: Any = None
    kl_weight: float = 1.0
    kl_annealing: float = 0.0
    split_batch: bool = False
    random_signs: bool = False
    crop_and_flip: bool = False
    augmix: bool = False
    input_noise: tuple[float, ...] = ()
    keep_best: bool = True
    tolerance: float = 0.0
    patience: int | None = None
    validation_samples: int = 4
    validation_batch_size: int = 1
    xla_from_steps: float = math.inf
    static_shapes: bool = False
    model_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    factory_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    own: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def first_whole_kl_epoch(self) -> int:
        """The first epoch, counted from 0, that ends with the KL at its full weight."""
        return max(math.ceil(self.kl_annealing * self.epochs) - 1, 0)


class Choice(NamedTuple):
    """Some settings that were chosen for the user, and a sentence on why."""

    values: dict[str, Any]
    reason: str

    def as_json(self) -> dict[str, Any]:
        return {"values": _plain(self.values), "reason": self.reason}

    def __str__(self) -> str:
        return (
            ", ".join(f"{name}={_plain(value)}" for name, value in self.values.items()) + f". {self.reason}"
        )


def _plain(value: Any) -> Any:
    """As JSON can hold it and a person can read it. A long list of numbers is given by its range."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | np.floating):
        return float(f"{value:.3g}")
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, tuple | list | np.ndarray):
        parts = [_plain(part) for part in np.ravel(value).tolist()]
        return parts if len(parts) <= 4 else f"{min(parts)} to {max(parts)}"
    return type(value).__name__
