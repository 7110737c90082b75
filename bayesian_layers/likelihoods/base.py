"""The one source of both the loss and the predictive density."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._checks import require
from bayesian_layers._config import naming, resolve

NAMES: dict[str, Any] = {}
named = naming("likelihoods", NAMES)


def get(identifier: Any) -> "Likelihood":
    """A likelihood from its name, its config or itself."""
    return resolve(identifier, Likelihood, NAMES, "likelihood")


def sum_over_outputs(values: tf.Tensor, keep: int = 2) -> tf.Tensor:
    """Sums all but the first `keep` axes: `[rows, draws, ...]` → `[rows, draws]`."""
    return tf.reduce_sum(values, list(range(keep, len(values.shape))))


def log_mean_exp(values: tf.Tensor) -> tf.Tensor:
    """Over the draws, axis 1."""
    return tf.reduce_logsumexp(values, 1) - math.log(values.shape[1])


class Likelihood(keras.layers.Layer):
    """p(y | outputs), in two steps: outputs → `parameters` → a TFP `distribution`.

    Only the first step may read variables, so a `Predictive`, which holds parameters, never changes. Both
    take any leading axes. A new likelihood needs only `distribution`:

        class Poisson(bl.likelihoods.Likelihood):
            def distribution(self, parameters):
                return tfp.distributions.Poisson(log_rate=parameters)
    """

    is_classification = False
    has_closed_form = False  # Whether `parameters` can integrate out Gaussian outputs.

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def build(self, input_shape: Sequence[int | None]) -> None:
        """Takes the shape of the network's outputs, `[rows, ..., width]`."""

    def call(self, outputs: tf.Tensor) -> tf.Tensor:
        return self.parameters(outputs)

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        """The distribution's parameters; given a `variance`, with that Gaussian noise averaged out."""
        return outputs

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        """The distribution of y. Its batch shape runs over rows, draws and independent outputs."""
        raise NotImplementedError

    def target_shape(self, output_shape: tf.TensorShape) -> tf.TensorShape:
        """The shape of y, and of the mean, for network outputs of `output_shape`."""
        return output_shape

    def targets(self, y: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        """y as float32 in the `shape` of the mean. It adds a last axis of size 1, and never broadcasts."""
        given, y = y.shape, tf.cast(y, tf.float32)
        if len(given) == len(shape) - 1 and shape[-1] == 1:
            y = y[..., None]
        if not y.shape.is_compatible_with(shape):
            raise ValueError(
                f"Expected targets of shape {shape}, to match the network's outputs under a "
                f"{type(self).__name__} likelihood. Received: {given}. Reshape y, or change the last layer."
            )
        return y

    def check_targets(self, y: tf.Tensor, shape: tf.TensorShape) -> None:
        """Raises for values that y cannot take. It runs before the compiled step."""
        y = self.targets(y, shape)
        require(tf.math.is_finite(y), y, "Expected finite targets. Received: {}. Drop those rows.")

    def log_prob(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """log p(y | draw), `[rows, draws]`, for parameters `[rows, draws, ...]`; summed over outputs."""
        distribution = self.distribution(parameters)
        shape = distribution.batch_shape + distribution.event_shape
        return sum_over_outputs(distribution.log_prob(self.targets(y, shape[:1] + shape[2:])[:, None]))

    def mixture_log_prob(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """log of the mean over draws of p(y | draw), `[rows]`."""
        return log_mean_exp(self.log_prob(parameters, y))

    def mixture(self, parameters: tf.Tensor) -> tfd.Distribution:
        """The equal mixture of the draws, with one batch entry for each row."""
        components = self.distribution(parameters)
        components = tfd.Independent(components, len(components.batch_shape) - 2)
        return tfd.MixtureSameFamily(tfd.Categorical(tf.zeros(tf.shape(parameters)[:2])), components)

    def class_probabilities(self, mean: tf.Tensor) -> tf.Tensor:
        """For classes: the mean as `[..., classes]`, summing to 1 over the last axis."""
        raise NotImplementedError

    def class_scores(self, parameters: tf.Tensor) -> tf.Tensor:
        """For classes: what `confidence` is the largest of. By default, the probabilities."""
        return self.class_probabilities(self.distribution(parameters).mean())

    def observation_precision(self, outputs: tf.Tensor) -> tf.Tensor:
        """How much one row tells about its outputs: `[..., width]` → `[...]`. It weights a GP's precision."""
        return tf.ones_like(outputs[..., 0])

    def is_unfitted(self) -> bool:
        """Whether the likelihood has a noise level that has been neither given nor learned."""
        return False

    def fit_noise(self, mean_square_error: tf.Tensor) -> None:
        """Sets that noise level from the mean squared error of each output, in the target's units."""
