"""Normal likelihoods: with one noise, with a noise for each row, and with correlated targets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_positive
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods.numeric import MIN_SCALE, RealValued, positive


class _Normal(RealValued):
    """The parameters of each target are its location and its scale."""

    has_closed_form = True

    def split(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The location and the noise scale, in the network's own units."""
        raise NotImplementedError

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        loc, scale = self.split(outputs)
        if variance is not None:
            scale = tf.sqrt(tf.square(scale) + variance[..., : loc.shape[-1]])
        return self.moved(tf.stack([loc, scale], -1), self.target_mean, self.target_scale)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return tfd.Normal(parameters[..., 0], parameters[..., 1])


@LIKELIHOODS.register("gaussian")
class Gaussian(_Normal):
    """For numbers whose noise has the same size in every row. Its name is `"gaussian"`.

    The network outputs the means, and each target has one noise scale:

        y ~ N(target_mean + target_scale · outputs, scale²)

    ```python
    model = bl.BayesianModel(bl.models.mlp((8,), 1, method="rank1"), bl.likelihoods.Gaussian(0.1))
    ```

    Args:
        scale: the noise's standard deviation, in the target's units. By default `fit` learns it, from
            the validation rows if it is given some. For a network that was trained elsewhere,
            `fit_posterior` sets it from the residuals.
        target_mean: subtracted from the targets, so that the network can work near 0. One number, or one for
            each target. Data, loss and predictions stay in the target's own units. By default a new network's
            first `fit` sets it and `target_scale` from the data, unless `scale` or a prior was given.
        target_scale: divides the targets, so that the network can work near 1. One number, or one for each
            target.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    # log(noise) = SPEED · raw_noise. Adam moves a variable by about its learning rate a step, which
    # would leave a plain log-scale far behind the network for thousands of steps.
    SPEED = 5.0

    def __init__(self, scale: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(scale=scale)
        self.given_scale = None if scale is None else float(scale)
        self.learns_noise = scale is None

    def build(self, input_shape: Sequence[int | None]) -> None:
        if self.given_scale is None:
            self.raw_noise = self.add_weight((input_shape[-1],), "zeros", name="raw_noise")

    def _noise(self) -> tf.Tensor:
        if self.given_scale is not None:
            return tf.constant(self.given_scale / self.target_scale, tf.float32)
        return tf.exp(self.SPEED * tf.convert_to_tensor(self.raw_noise)) + MIN_SCALE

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
        self.raw_noise.assign(tf.math.log(tf.maximum(noise, MIN_SCALE)) / self.SPEED)

    def scale_noise(self, factor: np.ndarray) -> None:
        self.raw_noise.assign_add(np.log(factor).astype(np.float32) / self.SPEED)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "scale": self.given_scale}


@LIKELIHOODS.register("heteroscedastic")
class Heteroscedastic(_Normal):
    """For numbers whose noise differs from row to row. Its name is `"heteroscedastic"`.

    The network outputs all the means, then all the standard deviations before a softplus.

    Args:
        target_mean: subtracted from the targets, so that the network can work near 0. One number, or one for
            each target.
        target_scale: divides the targets, so that the network can work near 1. One number, or one for each
            target.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    per_target = 2

    def build(self, input_shape: Sequence[int | None]) -> None:
        if (input_shape[-1] or 1) % 2:
            raise ValueError(
                f"Expected a location and a scale for each target, so an even number of outputs. Received "
                f"outputs of shape {tuple(input_shape)}. Double the last layer, or use likelihood='gaussian'."
            )

    def split(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loc, raw_scale = tf.split(outputs, 2, -1)
        return loc, positive(raw_scale) * self.noise_factor


@LIKELIHOODS.register("multivariate-normal")
class MultivariateNormal(RealValued):
    """For several numbers whose errors are correlated. Its name is `"multivariate-normal"`.

    y ~ N(loc, L Lᵀ), with a covariance for each row. The network outputs the means, then the lower triangle
    of L in the order of TFP's `fill_triangular`. A softplus makes its diagonal positive. The NLL is joint, so
    a weight or a mask covers all the targets of a row. Intervals and the CRPS are computed for each target
    separately.

    Args:
        target_mean: subtracted from the targets, so that the network can work near 0. One number, or one for
            each target.
        target_scale: divides the targets, so that the network can work near 1. One number, or one for each
            target.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def units(self, targets: int = 1) -> int:
        return targets * (targets + 3) // 2

    def count_targets(self, width: int) -> int:
        return (math.isqrt(9 + 8 * width) - 3) // 2

    def entry_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape[:-1]

    def standard_parts(self, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        targets = self.count_targets(outputs.shape[-1])
        raw = tfp.math.fill_triangular(outputs[..., targets:])
        return outputs[..., :targets, None], tf.where(np.eye(targets, dtype=bool), positive(raw), raw)

    def part_sizes(self, count: int) -> tuple[int, int]:
        return 1, count - 1

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return tfd.MultivariateNormalTriL(parameters[..., 0], parameters[..., 1:])

    def variance(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.square(parameters[..., 1:]), -1)
