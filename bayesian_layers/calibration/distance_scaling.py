"""The stage that makes a model less sure of rows that are far from its training data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._inputs.weights import spread
from bayesian_layers.calibration._logits import as_logits, by_class, with_average
from bayesian_layers.calibration.layer_distance import LayerDistance
from bayesian_layers.calibration.scaling import widened
from bayesian_layers.predictive import Predictive, Stage

_LARGEST_GAP = 30.0  # Between two logits. A class that is masked out counts as this far behind.
_MASKED = 300.0  # A class is masked out if it is so many times further behind than that, and than the second.
_SLIGHT = 0.1  # A gap that is no more than this, once flattened, need not be cut.
_FADING = 0.25  # How fast the classes' odds go on towards even, beyond the start.
_FARTHEST = 100.0


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class DistanceScaling(Stage):
    """The stage that `fit_distance_scaling` attaches. It doubts rows that are far from the training data.

    A row's excess is u = steepness · (log(1 + distance) - start). For classes, the probabilities are mixed
    with flatter ones of the same order, which have the weight sigmoid(u). For numbers, the variance is
    multiplied by 1 + level · softplus(u)². `Predictive.draws` of classes stay as they were.

    Args:
        distance: summarises the training rows' hidden layers.
        layers: the places of those layers, in the order in which the network calls them.
        start: the log distance at which the stage is half in force.
        steepness: how quickly it comes into force.
        level: for classes, the most by which a far row's top logit leads the mean of its logits.
        output: for a model with several outputs, the name of the one that this is for.
    """

    distance: LayerDistance = dataclasses.field(repr=False)
    layers: Sequence[int]
    start: float
    steepness: float
    level: float
    depends_on = ("weights", "noise", "draws")  # The hidden layers are averaged over the draws.
    fitted_by = "`bl.calibration.fit_distance_scaling`"

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return tuple(self.layers)

    def measure(self, hidden: list[tf.Tensor]) -> tf.Tensor:
        return log_distance(self.distance, hidden)

    def adjust(self, predictive: Predictive) -> Predictive:
        raise ValueError("Distance scaling needs the rows' hidden layers. Use `model.predictive(x)`.")

    def adjust_by(self, predictive: Predictive, measured: Any) -> Predictive:
        return doubted(predictive, self.steepness * (measured - self.start), self.level)


def log_distance(distance: LayerDistance, hidden: list[tf.Tensor]) -> tf.Tensor:
    """`[rows]`. Hidden layers that overflow are as far as can be."""
    found = tf.math.log(1 + distance(tf.concat(hidden, 1)))
    return tf.where(found < _FARTHEST, found, _FARTHEST)


def doubted(predictive: Predictive, excess: tf.Tensor, level: Any) -> Predictive:
    """The predictive of rows with this `excess`; see `DistanceScaling`."""
    excess = tf.clip_by_value(excess, -_FARTHEST, _FARTHEST)
    if not predictive.likelihood.is_classification:
        return widened(predictive, 1 + level * tf.square(tf.nn.softplus(excess)))
    near = by_class(predictive := as_logits(predictive))
    excess, gaps = spread(excess, len(near.shape)), near - tf.reduce_max(near, -1, keepdims=True)
    lead = 1e-6 - tf.reduce_mean(tf.maximum(gaps, -_LARGEST_GAP), -1, keepdims=True)
    flattening = tf.minimum(level / (lead * (1 + _FADING * tf.nn.softplus(excess))), 1.0)
    far = tf.nn.log_softmax(_flattened(gaps, flattening))
    parts = [near - tf.nn.softplus(excess), far - tf.nn.softplus(-excess)]
    return with_average(predictive, tf.reduce_logsumexp(tf.stack(parts), 0))


def _flattened(gaps: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Far from the data the gaps grow without bound, so beyond the largest only their logarithm counts."""
    second = tf.reduce_max(tf.where(gaps < 0, gaps, -1e30), -1, keepdims=True)
    is_masked = gaps < _MASKED * tf.minimum(second, -_LARGEST_GAP)
    within = tf.maximum(gaps, -tf.maximum(_LARGEST_GAP, _SLIGHT / factor))
    return factor * tf.where(is_masked, gaps, within - tf.math.log(1 + (within - gaps)))
