"""The Gaussian-process output layer of SNGP."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import scipy.linalg
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._config import register, require_count, require_positive
from bayesian_layers.layers.base import Features, PosteriorLayer, VariationalLayer, with_moments
from bayesian_layers.layers.maps import Shape
from bayesian_layers.layers.random_features import RandomFourierFeatures
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.posteriors.base import read


@register
class RandomFeatureGaussianProcess(VariationalLayer, PosteriorLayer):
    """f(x) = φ(x)β + b over random Fourier features, with a Laplace posterior on β (Liu et al. 2020).

    Training finds the mode of β under a N(0, I) prior. `BayesianModel.fit` then makes one pass for

        precision = I + Σᵢ wᵢ φ(xᵢ)ᵀφ(xᵢ),    variance(x) = φ(x) precision⁻¹ φ(x)ᵀ,

    shared by all outputs. wᵢ is the row's sample weight, divided in regression by its noise variance.
    Classes are predicted by the mean-field rule, softmax(f / sqrt(1 + mean_field_factor · variance)).
    Outside a `BayesianModel` the layer returns f. Inputs are not normalised, which would hide a shift.

    Args:
        units: the number of outputs.
        num_features: the width of φ.
        length_scale: of the RBF kernel; by default the square root of the input's width.
        amplitude: the prior's standard deviation of f.
        mean_field_factor: π/8 is the probit approximation. Another value scales the variance of the draws
            in proportion, so that they agree with the mean.
        use_bias: whether there is a b.
    """

    def __init__(
        self,
        units: int,
        *,
        num_features: int = 1024,
        length_scale: float | None = None,
        amplitude: float = 5.0,
        mean_field_factor: float = math.pi / 8,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count(units=units, num_features=num_features)
        require_positive(mean_field_factor=mean_field_factor)
        self.set_options(
            units=units,
            num_features=num_features,
            length_scale=length_scale,
            amplitude=amplitude,
            mean_field_factor=mean_field_factor,
            use_bias=use_bias,
        )
        self.random_features = RandomFourierFeatures(
            num_features, length_scale=length_scale, amplitude=amplitude, seed=self.seed, dtype="float32"
        )
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.random_features.build(input_shape)
        self.input_spec = self.random_features.input_spec
        width = self.num_features
        # Small but not zero, so that the layers below get a gradient from the first step.
        start = keras.initializers.RandomNormal(stddev=0.01, seed=self.seed)
        self.kernel = self.add_weight((width, self.units), start, name="kernel", autocast=False)
        self.bias = (
            self.add_weight((self.units,), "zeros", name="bias", autocast=False) if self.use_bias else None
        )
        fixed = {"shape": (width, width), "initializer": "zeros", "trainable": False, "autocast": False}
        self.precision = self.add_weight(name="precision", **fixed)
        # R, with RRᵀ = precision⁻¹. The variance ‖φR‖² cannot come out negative.
        self.covariance_root = self.add_weight(name="covariance_root", **fixed)
        self.charge_kl_to(self.kernel)

    def _mean(self, features: tf.Tensor) -> tf.Tensor:
        mean = keras.ops.matmul(features, read(self.kernel))
        return mean + read(self.bias) if self.use_bias else mean

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        noise = self.begin_call(inputs, training)
        self.tap(inputs)
        features = self.random_features.features(inputs)
        mean = self._mean(features)
        if not noise.shared_by_rows:
            return tf.cast(mean, self.compute_dtype)
        root = keras.ops.matmul(features, read(self.covariance_root))
        root *= (self.mean_field_factor / (math.pi / 8)) ** 0.5
        variance = tf.reduce_sum(tf.square(root), -1, keepdims=True) * tf.ones(self.units)
        sample = mean + keras.ops.matmul(root, noise.normal([self.num_features, self.units]))
        return with_moments(tf.cast(sample, self.compute_dtype), mean, variance)

    def kl(self) -> tf.Tensor:
        """The part of the KL that depends on the mode: ‖β‖² / 2."""
        return tf.nn.l2_loss(read(self.kernel))

    @property
    def posterior(self) -> tfd.Distribution:
        """The Laplace posterior of βᵀ: one multivariate Normal over the features for each output."""
        if not self.built or not self.fingerprint.numpy():
            raise AttributeError(f"Layer '{self.name}' has no posterior until `fit_posterior` has run.")
        scale = tf.linalg.LinearOperatorFullMatrix(read(self.covariance_root), is_non_singular=True)
        return tfd.MultivariateNormalLinearOperator(tf.transpose(read(self.kernel)), scale)

    def posterior_weights(self) -> list[keras.Variable]:
        return [self.precision, self.covariance_root]

    def clear_posterior(self) -> None:
        for variable in self.posterior_weights():
            variable.assign(tf.zeros(variable.shape))

    def fit_posterior(self, batches: Iterable[Features], likelihood: Likelihood) -> None:
        precision = np.eye(self.num_features)
        for batch in batches:
            features = self.random_features.features(batch.inputs)
            weight = tf.reshape(batch.weight, [-1] + [1] * (len(features.shape) - 1))
            weight *= likelihood.observation_precision(self._mean(features))[..., None]
            rows = (features * tf.sqrt(weight)).numpy().reshape(-1, self.num_features).astype(np.float64)
            precision += rows.T @ rows
        lower = scipy.linalg.cholesky(precision, lower=True)
        self.precision.assign(precision)
        self.covariance_root.assign(scipy.linalg.solve_triangular(lower, np.eye(len(lower)), lower=True).T)

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return {"kernel": [self.kernel], "bias": [self.bias] if self.use_bias else []}

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)
