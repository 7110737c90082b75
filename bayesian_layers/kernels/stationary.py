"""Kernels of the distance r = ‖(x - x') / length_scale‖, and their Fourier features."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf
from tensorflow_probability import math as tfp_math

from bayesian_layers._config import register_as
from bayesian_layers._registry import KERNELS
from bayesian_layers.kernels._cosine import cosine
from bayesian_layers.kernels.base import Kernel

_MATERN = {
    0.5: tfp_math.psd_kernels.MaternOneHalf,
    1.5: tfp_math.psd_kernels.MaternThreeHalves,
    2.5: tfp_math.psd_kernels.MaternFiveHalves,
}


class _Stationary(Kernel):
    """φ(x) = sqrt(2 / count) · cos(xW + b), with W from the kernel's spectrum (Rahimi and Recht 2007)."""

    def profile(self) -> tfp_math.psd_kernels.PositiveSemidefiniteKernel:
        raise NotImplementedError

    @property
    def can_be_centred(self) -> bool:
        return True  # No origin changes the kernel, and the mean rounds the least.

    def unit_matrix(self, x1: tf.Tensor, x2: tf.Tensor) -> tf.Tensor:
        origin = tf.stop_gradient(x2[:1])  # Distances come from inner products, which an offset would swamp.
        return self.profile().matrix(x1 - origin, x2 - origin)

    def unit_diagonal(self, x: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(x[..., 0])

    def spectrum(self, generator: np.random.Generator, count: int, orthogonal: bool) -> dict[str, np.ndarray]:
        frequencies = super().spectrum(generator, count, orthogonal)
        return {**frequencies, "phases": generator.uniform(0, 2 * np.pi, count)}

    def unit_features(self, projected: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return (2 / projected.shape[-1]) ** 0.5 * cosine(projected + weights["phases"])


@KERNELS.register("rbf")
class RBF(_Stationary):
    """The squared-exponential kernel, for very smooth functions. Its name is `"rbf"`.

    k = amplitude² · exp(-r² / 2), where r is the distance in length scales. The arguments are those of
    `Kernel`.
    """

    def profile(self) -> tfp_math.psd_kernels.PositiveSemidefiniteKernel:
        return tfp_math.psd_kernels.ExponentiatedQuadratic()


@register_as("kernels")
class Matern(_Stationary):
    """The Matérn kernel, for functions that are rougher than `RBF` assumes.

    Its names are `"matern12"`, `"matern32"` and `"matern52"`. k = amplitude² · p(s) · exp(-s), where s is
    sqrt(2 nu) times the distance in length scales, and p = 1, 1 + s or 1 + s + s² / 3 (Rasmussen and
    Williams, 2006, section 4.2).

    Args:
        nu: 0.5, 1.5 or 2.5, for functions that are continuous, once or twice differentiable.
        **kwargs: those of `Kernel`.
    """

    def __init__(self, nu: float = 2.5, **kwargs: Any) -> None:
        if nu not in _MATERN:
            raise ValueError(f"Expected `nu` to be 0.5, 1.5 or 2.5. Received: {nu!r}")
        super().__init__(**kwargs)
        self.nu = nu

    def profile(self) -> tfp_math.psd_kernels.PositiveSemidefiniteKernel:
        return _MATERN[self.nu]()

    def spectrum(self, generator: np.random.Generator, count: int, orthogonal: bool) -> dict[str, np.ndarray]:
        normal = super().spectrum(generator, count, orthogonal)
        # What data leave of the prior lies at high frequencies, which plain sampling seldom reaches. So
        # they get more of the features, each with less weight; the t's scale is drawn in strata.
        power, strata = self.nu + 0.5, (generator.permutation(count) + 1 - generator.random(count)) / count
        chi_square = 2 * scipy.special.gammaincinv(self.nu, strata**power)
        importance = power * strata ** (power - 1)
        return {**normal, "tails": np.sqrt(2 * self.nu / chi_square), "gains": np.sqrt(importance)}

    def unit_features(self, projected: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return weights["gains"] * super().unit_features(projected * weights["tails"], weights)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "nu": self.nu}


KERNELS.register("matern12")(functools.partial(Matern, 0.5))
KERNELS.register("matern32")(functools.partial(Matern, 1.5))
KERNELS.register("matern52")(functools.partial(Matern, 2.5))
