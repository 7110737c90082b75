"""Priors that take their parameters from a posterior."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_positive
from bayesian_layers._registry import PRIORS
from bayesian_layers.priors.base import Prior, _LocationScale

_SPREADS_IN_A_TIED_SCALE = 3


class _FromMoments(Prior):
    def build(self, layer: keras.Layer, weight: Any) -> None:
        if not weight.has_moments:
            raise ValueError(
                f"Expected a posterior with a known mean and variance under the {type(self).__name__} prior. "
                f"Received: {type(weight).__name__}. Use a Normal family, or a fixed prior."
            )


@PRIORS.register("empirical-bayes")
@dataclasses.dataclass(eq=False)
class EmpiricalBayes(_FromMoments):
    """A Normal prior whose scale is learned, so that it needs no tuning. Its name is `"empirical-bayes"`.

    It is N(loc, s²), with the one s for the whole tensor that maximises the ELBO: s² = mean E[(w - loc)²].

    It needs a posterior with a mean and a variance, which `"cauchy"` and `"real-nvp"` lack. So does `Tied`.

    Args:
        loc: the mean.
    """

    loc: float = 0.0

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        squares = tf.square(posterior.mean() - self.loc) + tf.square(posterior.stddev())
        return tfd.Normal(float(self.loc), tf.sqrt(tf.reduce_mean(squares)))


@PRIORS.register("tied")
@dataclasses.dataclass(eq=False)
class Tied(_FromMoments):
    """A Normal prior centred on the posterior's mean, which does not pull weights towards zero.

    Its name is `"tied"`. The KL then acts only on the posterior's spread.

    Args:
        scale: the standard deviation. With None it is set from the layer's size: 0.3 / sqrt(fan-in) for a
            kernel.
    """

    scale: float | None = 0.1

    def __post_init__(self) -> None:
        require_positive(scale=self.scale)

    def build(self, layer: keras.Layer, weight: Any) -> None:
        super().build(layer, weight)
        self._suitable_scale = _SPREADS_IN_A_TIED_SCALE * weight.spread

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        return tfd.Normal(posterior.mean(), float(self.scale or self._suitable_scale))


@PRIORS.register("previous")
class Previous(_LocationScale):
    """A prior for continual learning: the posterior from the previous task (Nguyen et al., 2018).

    Its name is `"previous"`, and `bl.variational.posterior_to_prior` updates it. It is a frozen copy of the
    posterior, correlations included, and is saved with the model. Until the first update each entry is
    Normal, or Cauchy under a Cauchy posterior.

    Args:
        loc: each entry's location until the first update.
        scale: each entry's scale until then.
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
