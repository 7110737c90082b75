"""A user's likelihood with its variance scaled, for recalibration."""

from typing import Any

import tensorflow as tf
from tensorflow_probability import bijectors as tfb
from tensorflow_probability import distributions as tfd

from bayesian_layers.likelihoods.base import Likelihood


class Stretched(Likelihood):
    """centre + ratio · (y - centre), for y under `base`. Centres and ratios follow the parameters."""

    def __init__(self, base: Likelihood) -> None:
        super().__init__(ignore_nan=base.ignore_nan)
        self._base = base
        self.support, self.has_variance = base.support, base.has_variance
        self._layout: tuple[int, bool]  # The base's last axis, and whether its mean lacks that axis.

    def packed(self, parameters: tf.Tensor, centre: tf.Tensor, ratio: Any) -> tf.Tensor:
        self._layout = parameters.shape[-1], len(centre.shape) < len(parameters.shape)
        added = [
            part[..., None] if self._layout[1] else part for part in (centre, ratio * tf.ones_like(centre))
        ]
        return tf.concat([parameters, *(part + tf.zeros_like(parameters[..., :1]) for part in added)], -1)

    def _unpacked(self, parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The base's parameters, the shift and the ratio."""
        width, is_scalar = self._layout
        centre, ratio = (
            part[..., 0] if is_scalar else part for part in tf.split(parameters[..., width:], 2, -1)
        )
        return parameters[..., :width], (1 - ratio) * centre, ratio

    def _moved(self, make: Any, parameters: tf.Tensor) -> tfd.Distribution:
        own, shift, ratio = self._unpacked(parameters)
        return tfb.Shift(shift)(tfb.Scale(ratio))(make(own))

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return self._moved(self._base.distribution, parameters)

    def marginals(self, parameters: tf.Tensor) -> tfd.Distribution:
        return self._moved(self._base.marginals, parameters)

    def mean(self, parameters: tf.Tensor) -> tf.Tensor:
        own, shift, ratio = self._unpacked(parameters)
        return shift + ratio * self._base.mean(own)

    def variance(self, parameters: tf.Tensor) -> tf.Tensor:
        own, _, ratio = self._unpacked(parameters)
        return ratio**2 * self._base.variance(own)

    def entry_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return self._base.entry_shape(shape)


def stretched(base: Likelihood, factor: Any) -> tuple[Likelihood, Any]:
    """`Likelihood.widened` for a likelihood that has none of its own."""
    if base.is_classification or not base.support.is_real_line:
        raise ValueError(
            f"Variance scaling needs a built-in likelihood for numbers, or one over all real numbers; got "
            f"{type(base).__name__}. For classes use `fit_temperature`; `fit_conformal` suits any likelihood."
        )
    with tf.init_scope():
        wider = Stretched(base)
    return wider, lambda parameters, mean: wider.packed(parameters, mean, factor**0.5)
