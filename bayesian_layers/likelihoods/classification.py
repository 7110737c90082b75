"""Likelihoods whose parameters are logits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._checks import require
from bayesian_layers._inputs.weights import row_weight
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods.base import Likelihood, log_mean_exp, sum_over_outputs

LARGEST_LOGIT = 1e30


class _Logits(Likelihood):
    is_classification = True
    has_closed_form = True

    def __init__(self, *, ignore_class: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if ignore_class is not None and not hasattr(ignore_class, "__index__"):
            raise ValueError(f"Expected `ignore_class` to be a whole number. Received: {ignore_class!r}")
        self.ignore_class = None if ignore_class is None else int(ignore_class)

    def target_shape(self, output_shape: tf.TensorShape) -> tf.TensorShape:
        return output_shape

    def mean_shape(self, parameters: tf.Tensor) -> tf.TensorShape:
        return parameters.shape[:1] + parameters.shape[2:]

    def _counts(self, labels: tf.Tensor) -> tf.Tensor | None:
        """False for each float label that is `ignore_class`, or a NaN to be ignored."""
        ignored = [tf.math.is_nan(labels)] if self.ignore_nan else []
        ignored += [] if self.ignore_class is None else [tf.equal(labels, float(self.ignore_class))]
        return ~tf.reduce_any(ignored, 0) if ignored else None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | (
            {} if self.ignore_class is None else {"ignore_class": self.ignore_class}
        )

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        """The logits; with a variance, the mean-field rule logits / sqrt(1 + π/8 · variance)."""
        # A class that is masked by -inf would give 0 · inf. The clipping lets a NaN through.
        logits = tf.where(tf.abs(outputs) > LARGEST_LOGIT, tf.sign(outputs) * LARGEST_LOGIT, outputs)
        return logits if variance is None else logits * tf.math.rsqrt(1 + math.pi / 8 * variance)

    def blurred(self, parameters: tf.Tensor, shift: Any, variance: Any) -> tuple[Likelihood, tf.Tensor]:
        return self, parameters * tf.math.rsqrt(1 + variance) + shift

    def mixture_log_prob(
        self, parameters: tf.Tensor, y: tf.Tensor, weight: tf.Tensor | None = None
    ) -> tf.Tensor:
        """With one output a row, soft labels get their cross-entropy against the averaged probabilities."""
        log_probabilities = self._log_probabilities(parameters)
        if log_probabilities.shape[2:-1].num_elements() != 1:
            return super().mixture_log_prob(parameters, y, weight)
        y, weight = self._weighted(parameters, y, weight)
        terms = tf.math.multiply_no_nan(log_mean_exp(log_probabilities), self.class_probabilities(y[:, 0]))
        return sum_over_outputs(terms, keep=1) * (1.0 if weight is None else row_weight(weight))

    def _log_probabilities(self, parameters: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError


@LIKELIHOODS.register("categorical", for_classes=True)
class Categorical(_Logits):
    """For one class out of several. Its name is `"categorical"`.

    The network outputs a logit for each class. Labels are class numbers, one-hot vectors or probabilities.

    ```python
    segmenter = bl.models.unet((None, None, 3), 5, method="mc-dropout")
    model = bl.BayesianModel(segmenter, bl.likelihoods.Categorical(ignore_class=255))
    ```

    Args:
        ignore_class: a label, such as 255 or -100, that marks rows or positions to leave out.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def entry_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape[:-1]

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

    def observed(self, y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor | None:
        if self.ignore_class is None and not self.ignore_nan:
            return None
        if (numbers := self._class_numbers(y, shape)) is None:
            y = self.shaped(y, shape)
            numbers = tf.cast(tf.argmax(y, -1), tf.float32) + 0 * tf.reduce_sum(y, -1)  # Keeps a NaN.
        return self._counts(tf.cast(numbers, tf.float32))

    def targets(self, y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        """One-hot or soft labels. Those to be ignored become class 0."""
        numbers, observed = self._class_numbers(y, shape), self.observed(y, shape)
        y = self.shaped(y if numbers is None else tf.one_hot(tf.cast(numbers, tf.int32), shape[-1]), shape)
        return y if observed is None else tf.where(observed[..., None], y, tf.one_hot(0, shape[-1]))

    def labels(self, targets: tf.Tensor) -> tf.Tensor:
        return tf.argmax(targets, -1, tf.int32)

    def check_targets(self, y: tf.Tensor, shape: tf.TensorShape, weight: tf.Tensor | None = None) -> None:
        if (numbers := self._class_numbers(y, shape)) is not None:
            value, observed = tf.cast(numbers, tf.float32), self.observed(y, shape)
            value = value if observed is None else tf.where(observed, value, 0.0)
            require(
                (value >= 0) & (value < shape[-1]) & tf.equal(value, tf.round(value)),
                numbers,
                f"Expected labels to be whole numbers from 0 to {shape[-1] - 1}, as the network has "
                f"{shape[-1]} outputs. Received: {{}}. Number the classes from 0, or widen the last layer. "
                "For a label that marks positions to leave out, use `Categorical(ignore_class=...)`.",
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


@LIKELIHOODS.register("bernoulli", for_classes=True)
class Bernoulli(_Logits):
    """For a yes or no, or for several independent ones (multi-label). Its name is `"bernoulli"`.

    The network outputs one logit for each label, and the predicted mean is the probability of yes.

    Args:
        ignore_class: a label, such as 255 or -1, that marks entries to leave out.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def entry_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape

    def observed(self, y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor | None:
        return self._counts(self.shaped(y, shape))

    def labels(self, targets: tf.Tensor) -> tf.Tensor:
        return tf.cast(targets >= 0.5, tf.int32)

    def class_weights(self, y: tf.Tensor, shape: tf.TensorShape, factors: Mapping[Any, float]) -> tf.Tensor:
        """The classes are 0 and 1. Given others, a row's class is its first label that is on, as in Keras."""
        if len(shape) == 2 and shape[-1] > 1 and max(map(int, factors)) > 1:
            return Categorical().class_weights(self.targets(y, shape), shape, factors)
        return super().class_weights(y, shape, factors)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return tfd.Bernoulli(logits=parameters, dtype=tf.float32)

    def _log_probabilities(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.math.log_sigmoid(tf.stack([-parameters, parameters], -1))

    def class_probabilities(self, mean: tf.Tensor) -> tf.Tensor:
        return tf.stack([1 - mean, mean], -1)

    def check_targets(self, y: tf.Tensor, shape: tf.TensorShape, weight: tf.Tensor | None = None) -> None:
        y = self.targets(y, shape)
        require(
            (y >= 0) & (y <= 1),
            y,
            "Expected labels from 0 to 1 for a Bernoulli likelihood. Received: {}. Recode them as 0 and 1; "
            "for more classes use the categorical likelihood; to leave some out, `ignore_class=`.",
        )
