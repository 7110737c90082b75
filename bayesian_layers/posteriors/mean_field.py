"""Families in which every entry is independent, with a location and a scale of its own."""

from typing import Any

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._draws.noise import Noise
from bayesian_layers.posteriors.base import family, read
from bayesian_layers.posteriors.location_scale import LocationScale


class MeanField(LocationScale):
    """w = loc + scale · ε, with each entry of ε independent and symmetric about zero."""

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

    has_moments = False

    def standard(self, noise: Noise, shape: Any) -> tf.Tensor:
        return noise.cauchy(shape)

    def distribution(self) -> tfd.Distribution:
        return tfd.Cauchy(read(self.loc), self.scale())
