"""Priors that take their parameters from a posterior."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_positive
from bayesian_layers.priors.base import Prior, _LocationScale, named

_SPREADS_IN_A_TIED_SCALE = 3


class _FromMoments(Prior):
    def build(self, layer: keras.Layer, weight: Any) -> None:
        if not weight.has_moments:
            raise ValueError(
                f"Expected a posterior with a known mean and variance under the {type(self).__name__} prior. "
                f"Received: {type(weight).__name__}. Use a Normal family, or a fixed prior."
            )


@named("empirical-bayes")
@dataclasses.dataclass(eq=False)
class EmpiricalBayes(_FromMoments):
    """N(loc, s²), with the one s for the whole tensor that maximises the ELBO: s² = mean E[(w - loc)²]."""

    loc: float = 0.0

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        squares = tf.square(posterior.mean() - self.loc) + tf.square(posterior.stddev())
        return tfd.Normal(float(self.loc), tf.sqrt(tf.reduce_mean(squares)))


@named("tied")
@dataclasses.dataclass(eq=False)
class Tied(_FromMoments):
    """N(the posterior's mean, scale²), so that the KL acts on the posterior's spread alone.

    Args:
        scale: with None it suits the layer's size: 0.3 / sqrt(fan-in) for a kernel.
    """

    scale: float | None = 0.1

    def __post_init__(self) -> None:
        require_positive(scale=self.scale)

    def build(self, layer: keras.Layer, weight: Any) -> None:
        super().build(layer, weight)
        self._suitable_scale = _SPREADS_IN_A_TIED_SCALE * weight.spread

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        return tfd.Normal(posterior.mean(), float(self.scale or self._suitable_scale))


@named("previous")
class Previous(_LocationScale):
    """The posterior as it was at the last `bl.variational.posterior_to_prior` (Nguyen et al. 2018).

    It is a frozen copy of the posterior's own family, correlations included, and is saved with the model.
    Until the first update each entry is N(loc, scale²), or Cauchy(loc, scale) under a Cauchy posterior.
    """

    def build(self, layer: keras.Layer, weight: Any) -> None:
        self._current = weight.variables
        self._kept = weight.frozen_copy(layer, self.loc, self.scale)

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        return self._kept.distribution()

    def update(self) -> None:
        """Copies the present posterior."""
        for kept, current in zip(self._kept.variables, self._current, strict=True):
            kept.assign(current)
