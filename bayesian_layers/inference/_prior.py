"""The prior that the samplers share: independent, zero-mean Normal."""

import dataclasses
import math
from collections.abc import Sequence

import keras

from bayesian_layers._arguments import require_positive
from bayesian_layers._compat.private import running_method
from bayesian_layers.model import BayesianModel, stock
from bayesian_layers.model.access import likelihoods_of

GAIN_FOR_LOGITS = 3.0  # Confident classes need outputs far above 1, which standardised targets do not.
_NOISE = "raw_noise"  # An optimizer is told nothing about its variables but their names and shapes.


def is_noise(variable: keras.Variable) -> bool:
    """Whether it is a Gaussian likelihood's learned noise."""
    return variable.name == _NOISE


def _is_running_a_regression() -> bool:
    """By the likelihood, or else the compiled loss, of the model that is building its optimizer."""
    model = running_method(("fit", "train_on_batch", "compile_from_config", "_prepare_steps"))[1].get("self")
    if isinstance(model, BayesianModel):
        return not any(one.is_classification for one in likelihoods_of(model).values())
    losses = stock.compiled_losses(model)
    return losses is not None and all(
        loss.likelihood in ("gaussian", "poisson") for loss in keras.tree.flatten(losses)
    )


def fan_in(variable: keras.Variable, depthwise: bool | None = None) -> int | None:
    """How many inputs each output of a kernel sums. None for a vector, or a table of embeddings.

    Args:
        depthwise: whether it is a depthwise convolution's. Where the layer is unknown, it is told by its
            name, or by having a window and one output for each channel.
    """
    shape = variable.shape
    if len(shape) < 2 or variable.name in ("bias", "embeddings"):
        return None
    if variable.path.endswith(("query/kernel", "key/kernel", "value/kernel")):  # [inputs, heads, size]
        return shape[0]
    window = math.prod(shape[:-2])
    if depthwise is None:
        is_named = "depthwise" in variable.path and variable.name != "pointwise_kernel"
        depthwise = len(shape) > 2 and (is_named or (shape[-1] == 1 and window > 1))
    return window if depthwise else window * shape[-2]


def natural_scale(inputs: int | None) -> float:
    """sqrt(2 / fan-in) for a kernel, which keeps a ReLU network's outputs of order 1; otherwise 1."""
    return math.sqrt(2 / inputs) if inputs else 1.0


@dataclasses.dataclass(frozen=True)
class WeightPrior:
    """One `scale` for every weight; or without it, the natural scales, times `gain` for kernels."""

    scale: float | None = None
    gain: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and not self.scale > 0:
            raise ValueError(
                f"Expected `prior_scale` to be positive, infinite or None. Received: {self.scale!r}"
            )
        require_positive(prior_gain=self.gain)
        if self.scale is not None and self.gain is not None:
            raise ValueError(
                f"Expected `prior_scale` or `prior_gain`. Received both: {self.scale}, {self.gain}"
            )

    @property
    def is_in_users_units(self) -> bool:
        """A scale is, so the targets must stay as they are. A gain is meant for standardised targets."""
        return self.scale is not None

    def precision(self, variable: keras.Variable, inputs: int | None, *, for_logits: bool) -> float:
        """1 / scale². The logarithm of a Gaussian likelihood's noise is N(0, 5²) under any prior."""
        if self.scale is not None and not is_noise(variable):
            return self.scale**-2
        gain = self.gain or (GAIN_FOR_LOGITS if for_logits else 1.0)
        return (gain * natural_scale(inputs)) ** -2 if inputs else 1.0

    def precisions(self, variables: Sequence[keras.Variable]) -> list[float]:
        """For an optimizer that is being built."""
        for_logits = not (any(map(is_noise, variables)) or _is_running_a_regression())
        return [self.precision(variable, fan_in(variable), for_logits=for_logits) for variable in variables]
