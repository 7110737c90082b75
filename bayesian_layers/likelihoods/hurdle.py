"""Amounts of which many are exactly zero."""

import math
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods import distributions
from bayesian_layers.likelihoods.numeric import positive
from bayesian_layers.likelihoods.positive import MIN_SPREAD, LogLinked, exponential
from bayesian_layers.likelihoods.support import AMOUNTS

_FAMILIES: dict[str, Any] = {"gamma": distributions.Gamma, "log-normal": distributions.log_normal_by_mean}
_LEAST_SQUARED_SPREAD = 1e-8


class _ZeroOrAmount(tfd.Distribution):
    """0 with probability exp(-rate), and otherwise an amount with the mean `size`."""

    def __init__(
        self, size: tf.Tensor, spread: tf.Tensor, rate: tf.Tensor, amounts: str, name: str = "Hurdle"
    ) -> None:
        parameters = {"size": size, "spread": spread, "rate": rate, "amounts": amounts, "name": name}
        self.size, self.spread, self.rate = map(tf.convert_to_tensor, (size, spread, rate))
        self._amount, self._chance = _FAMILIES[amounts](self.size, self.spread), -tf.math.expm1(-self.rate)
        super().__init__(self.size.dtype, tfd.NOT_REPARAMETERIZED, False, True, parameters, name=name)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {name: tfp.util.ParameterProperties() for name in ("size", "spread", "rate")}

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _event_shape_tensor(self) -> tf.Tensor:
        return tf.constant([], tf.int32)

    def _mean(self) -> tf.Tensor:
        return self._chance * self.size

    def _variance(self) -> tf.Tensor:
        return self._mean() * self.size * (tf.square(self.spread) + tf.exp(-self.rate))

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        above = tf.math.log(self._chance) + self._amount.log_prob(tf.where(y <= 0, 1.0, y))
        return tf.where(y < 0, -math.inf, tf.where(tf.equal(y, 0), -self.rate, above))

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        return tf.where(y < 0, 0.0, tf.exp(-self.rate) + self._chance * self._amount.cdf(y))

    def _sample_n(self, n: Any, seed: Any = None) -> tf.Tensor:
        first, second = tfp.random.split_seed(seed)
        occurs = tfd.Bernoulli(probs=self._chance, dtype=self.dtype).sample(n, first)
        return occurs * self._amount.sample(n, second)


@LIKELIHOODS.register("hurdle")
class Hurdle(LogLinked):
    """For amounts of which many are exactly zero, such as claims or rainfall. Its name is `"hurdle"`.

    Events come at some rate, and y is 0 if there is none, which has the probability exp(-rate). Otherwise y
    is above zero. The mean of y is the rate times the size of an event, so both grow with an exposure. The
    network outputs the logarithms of the sizes, then the spreads before a softplus, then the logarithms of
    the rates. A spread is the standard deviation of the amounts above zero, over their mean.

    Args:
        amounts: the family of the amounts above zero: `"gamma"`, or `"log-normal"` for a longer tail.
        target_scale: multiplies the size. By default a new network's first `fit` sets it from the targets.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    support, per_target = AMOUNTS, 3
    no_scaling: ClassVar[dict[str, float]] = LogLinked.no_scaling | {"target_rate": 1.0}
    target_rate: np.ndarray
    _exposed = 2

    def __init__(self, *, amounts: str = "gamma", **kwargs: Any) -> None:
        if amounts not in _FAMILIES:
            raise ValueError(f"Expected `amounts` to be one of {list(_FAMILIES)}. Received: {amounts!r}")
        super().__init__(**kwargs)
        self.amounts = amounts

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        log_size, raw_spread, log_rate = tf.unstack(self.by_target(outputs), axis=-1)
        rate = exponential(log_rate, self.target_rate)
        log_events = tf.math.log(rate) - tf.math.log(-tf.math.expm1(-rate))  # In a row that has any.
        size = exponential(log_size + log_events, self.target_scale)
        return tf.stack([size, positive(raw_spread, MIN_SPREAD) * self.noise_factor, rate], -1)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        size, spread, rate = tf.unstack(parameters, axis=-1)
        return _ZeroOrAmount(size, spread, rate, self.amounts)

    def with_moments(self, mean: tf.Tensor, variance: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        rate = like[..., 2]
        size = mean / -tf.math.expm1(-rate)
        square = tf.maximum(variance / mean / size - tf.exp(-rate), _LEAST_SQUARED_SPREAD)
        return tf.stack([size, tf.sqrt(square), rate], -1)

    def scaling(self, y: np.ndarray) -> dict[str, Any]:
        rows = np.sum(~np.isnan(y), 0)
        rate, mean = -np.log1p(-(np.sum(y > 0, 0) + 0.5) / (rows + 1)), np.nanmean(y, 0)
        return {"target_scale": np.where(mean > 0, mean / rate, 1), "target_rate": rate}

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return np.log(y / self.target_scale / self.target_rate + 0.5)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"amounts": self.amounts}
