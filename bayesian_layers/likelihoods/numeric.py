"""What the built-in likelihoods for numbers share. Their parameters are `[..., targets, a few]`."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._inputs.origins import origin_for
from bayesian_layers.likelihoods.base import Likelihood
from bayesian_layers.likelihoods.support import Support

MIN_SCALE = 1e-6  # In the network's units.


class Numeric(Likelihood):
    """The network outputs the first parameter of every target, then the second, and so on.

    Its *scaling* maps the network's outputs, which are near 1, to the target's units. Each part of it is one
    number, or one for each target, and is both an argument and an attribute.

    Attributes:
        is_scaled: whether the scaling has been given or set. Until then, a first `fit` may set it.
    """

    has_variance = True
    per_target = 1
    # The parts of the scaling, with the values at which they do nothing.
    no_scaling: ClassVar[dict[str, float]] = {"origin": 0.0, "target_scale": 1.0, "noise_factor": 1.0}
    target_scale: np.ndarray
    noise_factor: np.ndarray  # What validation rows made of the noise that the network predicts.

    def __init__(self, *, target_scale: Any = None, **kwargs: Any) -> None:
        kwargs["target_scale"], limits = target_scale, kwargs.pop("limits", (None, None))
        given = {name: value for name in self.no_scaling if (value := kwargs.pop(name, None)) is not None}
        super().__init__(**kwargs)
        self.set_scaling(self.no_scaling | given)
        self.is_scaled = bool(given)
        require_positive(target_scale=self.target_scale.min())
        self.set_limits(*limits)

    def set_limits(self, least: float | None, most: float | None) -> None:
        """Keeps the mean and the quantiles between values that the target is known not to pass."""
        self.support = self.support._replace(
            least=-math.inf if least is None else least, most=math.inf if most is None else most
        )

    def mean(self, parameters: tf.Tensor) -> tf.Tensor:
        return self.support.limited(super().mean(parameters))

    def get_scaling(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self.no_scaling}

    def set_scaling(self, parts: Mapping[str, Any]) -> None:
        """Changes those of the `parts` that differ, since each change makes the model compile anew."""
        for name, value in parts.items():
            value = np.asarray(value, np.float64 if name == "origin" else np.float32)
            if name not in vars(self) or (getattr(self, name) != value).any():
                setattr(self, name, value)
        self.is_scaled = True

    def scale_noise(self, factor: np.ndarray) -> None:
        self.set_scaling({"noise_factor": self.noise_factor * factor})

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
        scaling = self.scaling(y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1))
        return self.from_config(self.get_config() | self.no_scaling | scaling)

    def scaling(self, y: np.ndarray) -> dict[str, Any]:
        """The scaling that brings targets `[rows, targets]`, which may hold NaN, to a size near 1."""
        raise NotImplementedError

    def standardised(self, y: np.ndarray) -> np.ndarray:
        """The first outputs with which a network would predict y, which is less the `origin` here."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        scaling = {
            name: value.tolist()
            for name, value in self.get_scaling().items()
            if self.is_scaled and (name == "target_scale" or (value != self.no_scaling[name]).any())
        }
        limits = [end if math.isfinite(end) else None for end in (self.support.least, self.support.most)]
        return super().get_config() | scaling | ({} if limits == [None, None] else {"limits": limits})


class RealValued(Numeric):
    """A family that is closed under y → shift + factor · y.

    Its scaling also has `target_mean`: y = origin + target_mean + target_scale · (the network's value).
    """

    support = Support()
    learns_noise = True
    no_scaling: ClassVar[dict[str, float]] = Numeric.no_scaling | {"target_mean": 0.0}
    target_mean: np.ndarray

    def __init__(self, *, target_mean: Any = None, target_scale: Any = None, **kwargs: Any) -> None:
        if target_mean is not None and target_scale is not None and kwargs.get("origin") is None:
            kwargs["origin"] = origin_for(target_mean, target_scale)
            target_mean = target_mean - kwargs["origin"]
        super().__init__(target_mean=target_mean, target_scale=target_scale, **kwargs)

    def standard_parts(self, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The locations, then any scales, then any other parameters: each `[..., targets, some]`."""
        raise NotImplementedError

    def part_sizes(self, count: int) -> tuple[int, int]:
        """How many of a target's `count` parameters are locations, and how many are scales."""
        return 1, 1

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        standard = tf.concat(self.standard_parts(outputs), -1)
        if (self.noise_factor != 1).any():
            standard = self.with_noise_scaled(standard, self.noise_factor)
        return self.moved(standard, self.target_mean, self.target_scale)

    def with_noise_scaled(self, parameters: tf.Tensor, factor: Any) -> tf.Tensor:
        (locations, scales), places = self.part_sizes(parameters.shape[-1]), np.arange(parameters.shape[-1])
        is_scale = (places >= locations) & (places < locations + scales)
        return parameters * tf.where(is_scale, tf.convert_to_tensor(factor)[..., None], 1.0)

    def moved(self, parameters: tf.Tensor, shift: Any, factor: Any) -> tf.Tensor:
        """The parameters of shift + factor · y."""
        (locations, scales), places = self.part_sizes(parameters.shape[-1]), np.arange(parameters.shape[-1])
        factors = tf.where(places < locations + scales, tf.cast(factor, tf.float32)[..., None], 1.0)
        return parameters * factors + shift[..., None] * np.float32(places < locations)

    def widened(self, factor: Any) -> tuple[Likelihood, Any]:
        return self, lambda parameters, mean: self.moved(parameters, mean * (1 - factor**0.5), factor**0.5)

    def blurred(self, parameters: tf.Tensor, shift: Any, variance: Any) -> tuple[Likelihood, tf.Tensor]:
        ratio = tf.sqrt(1 + tf.math.divide_no_nan(variance, self.variance(parameters)))
        return self, self.moved(parameters, shift + Likelihood.mean(self, parameters) * (1 - ratio), ratio)

    def observation_precision(self, outputs: tf.Tensor) -> tf.Tensor:
        return 1 / tf.reduce_mean(self.variance(self.parameters(outputs)) / self.target_scale**2, -1)

    def scaling(self, y: np.ndarray) -> dict[str, Any]:
        mean, deviation = np.nanmean(y, 0), np.nanstd(y, 0)
        origin = origin_for(mean, deviation)
        scale = np.where(deviation > 1e-14 * np.abs(mean), deviation, np.maximum(np.abs(mean) * 1e-3, 1))
        return {"origin": origin, "target_mean": mean - origin, "target_scale": scale}

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return (y - self.target_mean) / self.target_scale


def positive(raw: tf.Tensor, least: float = MIN_SCALE) -> tf.Tensor:
    return tf.nn.softplus(raw) + least
