"""What the families share: a location and a positive scale for each entry."""

import copy
import dataclasses
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers.posteriors.base import RandomWeight, read

MIN_SCALE = 1e-8  # Keeps log(scale) and its gradient finite where the softplus underflows.


def raw_value(scale: Any) -> Any:
    """The inverse of the softplus."""
    return scale + np.log(-np.expm1(-scale))


@dataclasses.dataclass(eq=False, kw_only=True)
class LocationScale(RandomWeight):
    """The base of the families of the form w = loc + scale · z, where the family defines z.

    Args:
        initial_scale: the scale at the start of training. By default the layer chooses: 0.1 / sqrt(fan-in)
            for a kernel, and 0.03 for a rank-1 factor (0.0001 for a Cauchy one, whose tails reach much
            further).
    """

    initial_scale: float | None = None

    def __post_init__(self) -> None:
        require_positive(initial_scale=self.initial_scale)

    def scale_shape(self) -> tuple[int, ...]:
        return self.shape

    def build(self, layer: keras.Layer, spread: float) -> None:
        value = float(raw_value(self.initial_scale or spread))
        self.raw_scale = self.add_variable(layer, "raw_scale", self.scale_shape(), value=value)

    def scale(self) -> tf.Tensor:
        """Returns the current scale of each entry, which is the softplus of a variable."""
        return tf.nn.softplus(read(self.raw_scale)) + MIN_SCALE

    def assign(self, loc: Any, scale: Any, where: np.ndarray) -> None:
        super().assign(loc, scale, where)
        self.raw_scale.assign(np.where(where, raw_value(scale), self.raw_scale.numpy()))

    def frozen_copy(self, layer: keras.Layer, loc: float, scale: float) -> Self:
        """Adds to `layer` a second set of the variables, which never trains and starts independent."""
        other = copy.copy(self)
        other.name, other.frozen, other.variables, other.initial_scale = f"{self.name}_prior", True, [], scale
        other.loc = other.add_variable(layer, "loc", self.shape, value=loc)
        other.build(layer, scale)
        return other
