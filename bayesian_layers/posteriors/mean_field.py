"""Families in which every entry is independent, with a location and a scale of its own."""

from typing import Any

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._draws.noise import Noise
from bayesian_layers._registry import POSTERIORS
from bayesian_layers.posteriors.base import read
from bayesian_layers.posteriors.location_scale import LocationScale


class MeanField(LocationScale):
    """w = loc + scale · ε, with each entry of ε independent and symmetric about zero."""

    def standard(self, noise: Noise, shape: Any) -> tf.Tensor:
        """ε."""
        raise NotImplementedError

    def sample(self, noise: Noise) -> tf.Tensor:
        return read(self.loc) + self.scale() * self.standard(noise, self.shape)


@POSTERIORS.register("normal")
class Normal(MeanField):
    """An independent Normal for each entry: mean-field inference (Blundell et al., 2015).

    Its name is `"normal"`, and it is the layers' default.

    Args:
        initial_scale: the standard deviation at the start of training. By default the layer chooses: 0.1 /
            sqrt(fan-in) for a kernel, and 0.03 for a rank-1 factor.
    """

    def standard(self, noise: Noise, shape: Any) -> tf.Tensor:
        return noise.normal(shape)

    def distribution(self) -> tfd.Distribution:
        return tfd.Normal(read(self.loc), self.scale())


@POSTERIORS.register("cauchy")
class Cauchy(MeanField):
    """An independent Cauchy for each entry, for heavy-tailed rank-1 factors (Dusenberry et al., 2020).

    Its name is `"cauchy"`. It has no mean, and `loc` is its median.

    Args:
        initial_scale: the scale at the start of training. By default the layer chooses: 0.1 / sqrt(fan-in)
            for a kernel, and 0.0001 for a rank-1 factor.
    """

    has_moments = False

    def standard(self, noise: Noise, shape: Any) -> tf.Tensor:
        return noise.cauchy(shape)

    def distribution(self) -> tfd.Distribution:
        return tfd.Cauchy(read(self.loc), self.scale())
