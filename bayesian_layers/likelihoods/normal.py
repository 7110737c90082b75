"""Normal likelihoods. Their parameters are `[..., outputs, 2]`: location and scale in the target's units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._config import require_positive
from bayesian_layers.likelihoods.base import Likelihood, named

MIN_NOISE = 1e-6


class _Normal(Likelihood):
    has_closed_form = True

    def __init__(self, *, target_mean: Any = 0.0, target_scale: Any = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_mean = np.asarray(target_mean, np.float32)
        self.target_scale = np.asarray(target_scale, np.float32)
        require_positive(target_scale=self.target_scale.min())

    def split(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The location and the noise scale, in the network's own units."""
        raise NotImplementedError

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        loc, scale = self.split(outputs)
        if variance is not None:
            scale = tf.sqrt(tf.square(scale) + variance[..., : loc.shape[-1]])
        return tf.stack([loc * self.target_scale + self.target_mean, scale * self.target_scale], -1)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return tfd.Normal(parameters[..., 0], parameters[..., 1])

    def target_shape(self, output_shape: tf.TensorShape) -> tf.TensorShape:
        return output_shape[:-1] + tf.TensorShape([output_shape[-1] // self.units(1)])

    def entry_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape

    def mean_shape(self, parameters: tf.Tensor) -> tf.TensorShape:
        return parameters.shape[:1] + parameters.shape[2:-1]

    def observation_precision(self, outputs: tf.Tensor) -> tf.Tensor:
        return 1 / tf.reduce_mean(tf.square(self.split(outputs)[1]), -1)

    def get_config(self) -> dict[str, Any]:
        units = {"target_mean": self.target_mean.tolist(), "target_scale": self.target_scale.tolist()}
        return {**super().get_config(), **units}


@named("gaussian")
class Gaussian(_Normal):
    """y ~ N(target_mean + target_scale · outputs, scale²), with one noise scale for each output.

    Args:
        scale: the noise's standard deviation in the target's units. By default it is learned by `fit`; for a
            network trained elsewhere, `fit_posterior` sets it from the residuals.
        target_mean, target_scale: let the network work in standardised units while data, loss and
            predictions stay in the target's own.
    """

    # log(noise) = SPEED · raw_noise. Adam moves a variable by about its learning rate a step, which
    # would leave a plain log-scale far behind the network for thousands of steps.
    SPEED = 5.0

    def __init__(self, scale: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(scale=scale)
        self.given_scale = None if scale is None else float(scale)

    def build(self, input_shape: Sequence[int | None]) -> None:
        if self.given_scale is None:
            self.raw_noise = self.add_weight((input_shape[-1],), "zeros", name="raw_noise")

    def _noise(self) -> tf.Tensor:
        if self.given_scale is not None:
            return tf.constant(self.given_scale / self.target_scale, tf.float32)
        return tf.exp(self.SPEED * tf.convert_to_tensor(self.raw_noise)) + MIN_NOISE

    @property
    def scale(self) -> tf.Tensor:
        """The noise's standard deviation, in the target's units."""
        return self._noise() * self.target_scale

    def split(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return outputs, self._noise() * tf.ones_like(outputs)

    def is_unfitted(self) -> bool:
        return self.given_scale is None and not self.raw_noise.numpy().any()

    def fit_noise(self, mean_square_error: tf.Tensor) -> None:
        noise = tf.sqrt(tf.cast(mean_square_error, tf.float32)) / self.target_scale
        self.raw_noise.assign(tf.math.log(tf.maximum(noise, MIN_NOISE)) / self.SPEED)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "scale": self.given_scale}


@named("heteroscedastic")
class Heteroscedastic(_Normal):
    """y ~ N(loc, softplus(raw scale)²), where the network outputs all the locations, then all the raw scales.

    Args:
        target_mean, target_scale: as in `Gaussian`.
    """

    def units(self, targets: int = 1) -> int:
        return 2 * targets

    def build(self, input_shape: Sequence[int | None]) -> None:
        if (input_shape[-1] or 1) % 2:
            raise ValueError(
                f"Expected a location and a scale for each target, so an even number of outputs. Received "
                f"outputs of shape {tuple(input_shape)}. Double the last layer, or use likelihood='gaussian'."
            )

    def split(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loc, raw_scale = tf.split(outputs, 2, -1)
        return loc, tf.nn.softplus(raw_scale) + MIN_NOISE
