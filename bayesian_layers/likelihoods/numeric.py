"""What the built-in likelihoods for numbers share. Their parameters are `[..., targets, a few]`."""

import warnings
from typing import Any, Self

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._inputs.weights import spread
from bayesian_layers.likelihoods.base import Likelihood
from bayesian_layers.likelihoods.support import Support

MIN_SCALE = 1e-6  # In the network's units.


class Numeric(Likelihood):
    """The network outputs the first parameter of every target, then the second, and so on."""

    has_variance = True
    per_target = 1

    def __init__(self, *, target_scale: Any = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_scale = np.asarray(target_scale, np.float32)
        require_positive(target_scale=self.target_scale.min())

    def units(self, targets: int = 1) -> int:
        return self.per_target * targets

    def count_targets(self, width: int) -> int:
        """The inverse of `units`."""
        return width // self.per_target

    def by_target(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[..., width]` → `[..., targets, per_target]`."""
        return tf.stack(tf.split(outputs, self.per_target, -1), -1)

    def target_shape(self, output_shape: tf.TensorShape) -> tf.TensorShape:
        return output_shape[:-1] + tf.TensorShape([self.count_targets(output_shape[-1])])

    def entry_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape

    def mean_shape(self, parameters: tf.Tensor) -> tf.TensorShape:
        return parameters.shape[:1] + parameters.shape[2:-1]

    def scaled_to(self, y: Any) -> Self:
        y = np.asarray(y, np.float64)
        return self.from_config(
            self.get_config() | self.scaling(y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1))
        )

    def scaling(self, y: np.ndarray) -> dict[str, Any]:
        """The arguments that bring targets `[rows, targets]`, which may hold NaN, to a size near 1."""
        raise NotImplementedError

    def standardised(self, y: np.ndarray) -> np.ndarray:
        """The first outputs with which a network would predict y."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "target_scale": self.target_scale.tolist()}


class RealValued(Numeric):
    """A family that is closed under y → shift + factor · y.

    Args:
        target_mean, target_scale: let the network work in standardised units while data, loss and
            predictions stay in the target's own. Each is one number, or one for each target.
    """

    support = Support()

    def __init__(self, *, target_mean: Any = 0.0, target_scale: Any = 1.0, **kwargs: Any) -> None:
        super().__init__(target_scale=target_scale, **kwargs)
        self.target_mean = np.asarray(target_mean, np.float32)

    def standard_parts(self, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The locations, then any scales, then any other parameters: each `[..., targets, some]`."""
        raise NotImplementedError

    def part_sizes(self, count: int) -> tuple[int, int]:
        """How many of a target's `count` parameters are locations, and how many are scales."""
        return 1, 1

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        return self.moved(tf.concat(self.standard_parts(outputs), -1), self.target_mean, self.target_scale)

    def moved(self, parameters: tf.Tensor, shift: Any, factor: Any) -> tf.Tensor:
        """The parameters of shift + factor · y."""
        (locations, scales), places = self.part_sizes(parameters.shape[-1]), np.arange(parameters.shape[-1])
        factors = np.where(places < locations + scales, np.asarray(factor)[..., None], 1).astype(np.float32)
        return parameters * factors + shift[..., None] * np.float32(places < locations)

    def widened(self, factor: float) -> tuple[Likelihood, Any]:
        return self, lambda parameters, mean: self.moved(parameters, mean * (1 - factor**0.5), factor**0.5)

    def observation_precision(self, outputs: tf.Tensor) -> tf.Tensor:
        return 1 / tf.reduce_mean(self.variance(self.parameters(outputs)) / self.target_scale**2, -1)

    def scaling(self, y: np.ndarray) -> dict[str, Any]:
        deviation = np.nanstd(y, 0)
        return {"target_mean": np.nanmean(y, 0), "target_scale": np.where(deviation > 0, deviation, 1)}

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return (y - self.target_mean) / self.target_scale

    def check_scale(self, y: tf.Tensor, weight: tf.Tensor) -> None:
        counted = np.broadcast_to(spread(weight, len(y.shape)), y.shape) > 0
        errors = np.ma.array(self.standardised(np.asarray(y, np.float64)), mask=~counted)
        sizes = np.ma.filled(np.sqrt((errors**2).reshape(-1, errors.shape[-1]).mean(0)), 1.0)
        if (far := sizes[(sizes > 100) | ((sizes < 1e-3) & (sizes > 0))]).size:
            warnings.warn(
                f"The targets are about {far[0]:.2g} in the network's units, where its outputs start near 1, "
                f"so it will hardly fit them. Use `bl.likelihoods.{type(self).__name__}(target_mean="
                "y.mean(0), target_scale=y.std(0))`, or `likelihood.scaled_to(y)`.",
                stacklevel=4,
            )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "target_mean": self.target_mean.tolist()}


def positive(raw: tf.Tensor, least: float = MIN_SCALE) -> tf.Tensor:
    return tf.nn.softplus(raw) + least
