"""Scores of how badly a target suits a prediction, and the targets whose score is within a bound."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from bayesian_layers._draws.noise import uniform_of_rows
from bayesian_layers._inputs.weights import spread
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.likelihoods.support import Support
from bayesian_layers.predictive import Predictive

CLASS_SCORES = ("probability", "aps", "raps")
NUMBER_SCORES = ("deviation", "quantile")
RAPS_PENALTY, RAPS_FREE_RANKS = 0.01, 2
# Regions are widened by this share, so that float32's rounding cannot put a tied score outside.
_ROUNDING = 5e-7


def score_name(score: str | None, likelihood: Likelihood) -> str:
    """`score` if it suits the likelihood, and by default the first that does."""
    names = CLASS_SCORES if likelihood.is_classification else NUMBER_SCORES
    if score not in (None, *names):
        raise ValueError(f"Expected `score` to be one of {names} for this likelihood; got {score!r}.")
    return score or names[0]


@dataclasses.dataclass(frozen=True)
class Score:
    """One of the named scores.

    Args:
        level: the coverage of the interval that `"quantile"` starts from.
        seed: randomises `"aps"` and `"raps"`, by a number that depends on it and on the row's inputs alone.
    """

    name: str
    level: float
    seed: int | None = None

    def of_targets(self, predictive: Predictive, targets: tf.Tensor, inputs: Any) -> tf.Tensor:
        """One score for each target."""
        if self.name in CLASS_SCORES:
            return at_labels(self._of_classes(predictive, inputs), predictive, targets)
        low, high, unit = self._start(predictive)
        return tf.maximum(low - targets, targets - high) / unit

    def region(self, predictive: Predictive, bound: Any, inputs: Any) -> dict[str, tf.Tensor]:
        """`prediction_set`, or `lower` and `upper`: what scores `bound` or less."""
        if self.name in CLASS_SCORES:
            widened = bound * (1 + _ROUNDING * tf.sign(bound))
            return {"prediction_set": self._of_classes(predictive, inputs) <= widened}
        low, high, unit = self._start(predictive.without_origin())
        reach = bound * (1 + _ROUNDING * tf.sign(bound)) * unit
        lower, upper = low - reach - _ROUNDING * abs(low), high + reach + _ROUNDING * abs(high)
        # A negative bound can leave nothing between the two. They then meet in the middle.
        lower, upper = tf.minimum(lower, (low + high) / 2), tf.maximum(upper, (low + high) / 2)
        is_unbounded = tf.equal(bound, math.inf)  # LiteRT's arithmetic stops at the largest finite number.
        lower, upper = tf.where(is_unbounded, -math.inf, lower), tf.where(is_unbounded, math.inf, upper)
        lower, upper = within_support(lower, upper, predictive.likelihood.support)
        return {"lower": predictive.plus_origin(lower), "upper": predictive.plus_origin(upper)}

    def _start(self, predictive: Predictive) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """The interval whose targets score 0 or less, and the unit of distances from it."""
        if self.name == "deviation":
            return predictive.mean, predictive.mean, tf.sqrt(predictive.variance)
        return *predictive.interval(self.level), 1.0

    def _of_classes(self, predictive: Predictive, inputs: Any) -> tf.Tensor:
        probabilities: tf.Tensor = predictive.class_probabilities
        if self.name == "probability":
            return -probabilities
        falling, order = tf.math.top_k(probabilities, probabilities.shape[-1])
        scores = tf.cumsum(falling, -1)
        if self.seed is not None:
            if inputs is None:
                raise ValueError("A randomised score needs the rows' inputs. Use `model.predict`.")
            scores -= spread(uniform_of_rows(inputs, self.seed), len(falling.shape)) * falling
        if self.name == "raps":
            scores += RAPS_PENALTY * tf.nn.relu(tf.range(1.0, falling.shape[-1] + 1) - RAPS_FREE_RANKS)
        return tf.gather(scores, tf.argsort(order), batch_dims=len(order.shape) - 1)


def within_support(lower: Any, upper: Any, support: Support) -> tuple[Any, Any]:
    """The narrowest interval that holds the same possible targets."""
    if not support.is_real_line:
        lower, upper = tf.maximum(lower, support.low), tf.minimum(upper, support.high)
    if support.discrete:
        lower, upper = tf.minimum(tf.math.ceil(lower), tf.floor(upper)), tf.floor(upper)
    return support.limited(lower), support.limited(upper)


def at_labels(values: tf.Tensor, predictive: Predictive, targets: tf.Tensor) -> tf.Tensor:
    """Of a value for each class, the true class's."""
    labels = predictive.likelihood.class_probabilities(targets)
    if not tf.reduce_all(tf.equal(labels, tf.round(labels))):
        raise ValueError("Expected one class for each label; got soft labels, which no set can cover.")
    return tf.reduce_sum(tf.cast(labels, values.dtype) * values, -1)
