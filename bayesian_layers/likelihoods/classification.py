"""Likelihoods whose parameters are logits."""

import math
from collections.abc import Sequence

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._checks import require
from bayesian_layers.likelihoods.base import Likelihood, log_mean_exp, named, sum_over_outputs


class _Logits(Likelihood):
    is_classification = True
    has_closed_form = True

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        """The logits; with a variance, the mean-field rule logits / sqrt(1 + π/8 · variance)."""
        return outputs if variance is None else outputs * tf.math.rsqrt(1 + math.pi / 8 * variance)

    def mixture_log_prob(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """With one output a row, soft labels get their cross-entropy against the averaged probabilities."""
        log_probabilities = self._log_probabilities(parameters)
        if log_probabilities.shape[2:-1].num_elements() != 1:
            return super().mixture_log_prob(parameters, y)
        y = self.class_probabilities(self.targets(y, parameters.shape[:1] + parameters.shape[2:]))
        return sum_over_outputs(tf.math.multiply_no_nan(log_mean_exp(log_probabilities), y), keep=1)

    def _log_probabilities(self, parameters: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError


@named("categorical")
class Categorical(_Logits):
    """One of several classes, from logits `[..., classes]`. Labels are class numbers, one-hot or soft."""

    def build(self, input_shape: Sequence[int | None]) -> None:
        if (input_shape[-1] or 0) < 2:
            raise ValueError(
                f"Expected a logit for each of two or more classes. Received outputs of shape "
                f"{tuple(input_shape)}. For a single logit use likelihood='bernoulli'."
            )

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return tfd.OneHotCategorical(logits=parameters, dtype=tf.float32)

    def mixture(self, parameters: tf.Tensor) -> tfd.Distribution:
        """A `Categorical` over class numbers with the averaged probabilities."""
        return tfd.Categorical(logits=log_mean_exp(self._log_probabilities(parameters)))

    def _log_probabilities(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(parameters)

    def class_probabilities(self, mean: tf.Tensor) -> tf.Tensor:
        return mean

    @staticmethod
    def _class_numbers(y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor | None:
        if len(y.shape) == len(shape) and y.shape[-1] == 1:
            y = y[..., 0]
        return y if y.shape.is_compatible_with(shape[:-1]) else None

    def targets(self, y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        numbers = self._class_numbers(y, shape)
        return super().targets(
            y if numbers is None else tf.one_hot(tf.cast(numbers, tf.int32), shape[-1]), shape
        )

    def check_targets(self, y: tf.Tensor, shape: tf.TensorShape) -> None:
        if (numbers := self._class_numbers(y, shape)) is not None:
            value = tf.cast(numbers, tf.float32)
            require(
                (value >= 0) & (value < shape[-1]) & tf.equal(value, tf.round(value)),
                numbers,
                f"Expected labels to be whole numbers from 0 to {shape[-1] - 1}, as the network has "
                f"{shape[-1]} outputs. Received: {{}}. Number the classes from 0, or widen the last layer.",
            )
            return
        y = self.targets(y, shape)
        require(y >= 0, y, "Expected one-hot or soft labels of zero or more. Received: {}")
        total = tf.reduce_sum(y, -1)
        require(
            tf.abs(total - 1) < 1e-2,
            total,
            "Expected one-hot or soft labels that sum to 1. Received a sum of {}. Divide counts by their "
            "sum; for several labels a row use the Bernoulli likelihood.",
        )


@named("bernoulli")
class Bernoulli(_Logits):
    """An independent yes or no for each logit. The mean is the probability of yes."""

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return tfd.Bernoulli(logits=parameters, dtype=tf.float32)

    def _log_probabilities(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.math.log_sigmoid(tf.stack([-parameters, parameters], -1))

    def class_probabilities(self, mean: tf.Tensor) -> tf.Tensor:
        return tf.stack([1 - mean, mean], -1)

    def check_targets(self, y: tf.Tensor, shape: tf.TensorShape) -> None:
        y = self.targets(y, shape)
        require(
            (y >= 0) & (y <= 1),
            y,
            "Expected labels from 0 to 1 for a Bernoulli likelihood. Received: {}. Recode them as 0 and 1; "
            "for more classes use the categorical likelihood.",
        )
