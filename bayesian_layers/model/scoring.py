"""Gives each compiled metric what it takes: the whole `Predictive`, or its mean."""

import functools
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import compiled_metrics
from bayesian_layers._inputs.batch import pick
from bayesian_layers._inputs.weights import product, spread
from bayesian_layers.model.losses import require_depends_on_errors
from bayesian_layers.predictive import Predictive


def update_metrics(model: keras.Model, y: Any, predictives: Mapping[str, Predictive], weight: Any) -> None:
    """Masks reach every metric. As in Keras, sample weights reach the `weighted_metrics` alone."""
    targets = {name: pick(y, name) for name in predictives}
    means = {name: predictive.mean for name, predictive in predictives.items()}
    for name, metric, is_weighted in compiled_metrics(model, targets, means):
        arguments = targets[name], predictives[name], pick(weight, name) if is_weighted else None
        if not getattr(metric, "takes_predictive", False):
            arguments = _for_stock_metric(*arguments)
        metric.update_state(*arguments[:2], sample_weight=arguments[2])


def require_metrics_take_origins(model: keras.Model, y: Any, predictives: Mapping[str, Predictive]) -> None:
    """A step sees a target less its origin, which suits only the metrics of errors."""
    targets = {name: pick(y, name) for name in predictives}
    for name, metric, _ in compiled_metrics(
        model, targets, {name: p.mean for name, p in predictives.items()}
    ):
        if predictives[name].likelihood.has_origin and not getattr(metric, "takes_predictive", False):
            score, width = functools.partial(_score, metric), predictives[name].mean.shape[-1]
            require_depends_on_errors(score, width, f"the metric '{metric.name}'")


def _score(metric: keras.Metric, y: tf.Tensor, predicted: tf.Tensor) -> Any:
    metric.reset_state()
    return metric(y, predicted)


def _for_stock_metric(y: tf.Tensor, predictive: Predictive, weight: Any) -> tuple[Any, Any, Any]:
    """Weighted positions become rows: Keras would weigh a position by the inverse of its batch's length."""
    mean = predictive.mean
    weight = product(weight, predictive.mask, predictive.likelihood.observed(y, mean.shape))
    if weight is None:
        return y, mean, None
    y = y[..., None] if len(y.shape) < len(weight.shape) else y
    y = tf.where(spread(weight, len(y.shape)) > 0, y, tf.zeros_like(y))  # An ignored label may be no class.
    if (axes := len(weight.shape)) == 1:
        return y, mean, weight

    def as_rows(values: tf.Tensor) -> tf.Tensor:
        rest = keras.ops.shape(values)[axes:] or ([1] if len(mean.shape) == axes else [])
        return tf.reshape(values, [tf.reduce_prod(tf.shape(values)[:axes]), *rest])

    return as_rows(y), as_rows(mean), tf.reshape(tf.broadcast_to(weight, tf.shape(mean)[:axes]), [-1])
