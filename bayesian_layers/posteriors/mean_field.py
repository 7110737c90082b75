"""Families in which every entry is independent, with a location and a scale of its own."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._config import require_positive
from bayesian_layers._noise import Noise
from bayesian_layers.posteriors.base import RandomWeight, family, read

MIN_SCALE = 1e-8  # Keeps log(scale) and its gradient finite where the softplus underflows.


def positive(raw: tf.Tensor) -> tf.Tensor:
    return tf.nn.softplus(raw) + MIN_SCALE


def raw_value(scale: float) -> float:
    """The inverse of the softplus."""
    return scale + math.log(-math.expm1(-scale))


@dataclasses.dataclass(eq=False, kw_only=True)
class MeanField(RandomWeight):
    """w = loc + softplus(raw_scale) · ε, with ε symmetric about zero.

    Args:
        initial_scale: by default the layer chooses: 0.1 / sqrt(fan-in) for a kernel, 0.03 for a factor.
    """

    initial_scale: float | None = None

    def __post_init__(self) -> None:
        require_positive(initial_scale=self.initial_scale)

    def build(self, layer: keras.Layer, spread: float) -> None:
        self.raw_scale = layer.add_weight(
            name=f"{self.name}_raw_scale",
            shape=self.shape,
            initializer=keras.initializers.Constant(raw_value(self.initial_scale or spread)),
            autocast=False,
        )

    def scale(self) -> tf.Tensor:
        return positive(read(self.raw_scale))

    def standard(self, noise: Noise, shape: Any) -> tf.Tensor:
        """ε."""
        raise NotImplementedError

    def sample(self, noise: Noise) -> tf.Tensor:
        return read(self.loc) + self.scale() * self.standard(noise, self.shape)


@family("normal")
class Normal(MeanField):
    """Mean-field Normal (Blundell et al. 2015)."""

    def standard(self, noise: Noise, shape: Any) -> tf.Tensor:
        return noise.normal(shape)

    def distribution(self) -> tfd.Distribution:
        return tfd.Normal(read(self.loc), self.scale())


@family("cauchy")
class Cauchy(MeanField):
    """Mean-field Cauchy (Dusenberry et al. 2020). It has no mean; `loc` is its median."""

    def standard(self, noise: Noise, shape: Any) -> tf.Tensor:
        return noise.cauchy(shape)

    def distribution(self) -> tfd.Distribution:
        return tfd.Cauchy(read(self.loc), self.scale())
