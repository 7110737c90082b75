"""The Gaussian process with no approximation, as a layer that holds its training rows."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import scipy.optimize
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers._draws.noise import Noise, current_draw
from bayesian_layers._inputs.weights import spread
from bayesian_layers.gp import evidence
from bayesian_layers.gp.base import GaussianProcessLayer, Moments, read64, squares, with_variance
from bayesian_layers.layers.base import PosteriorBatch
from bayesian_layers.layers.maps import Shape
from bayesian_layers.layers.noise_free_posterior import NoiseFreePosterior
from bayesian_layers.likelihoods import Gaussian, Likelihood
from bayesian_layers.posteriors.base import read

MAX_ROWS = 5000
_MEANS = ("zero", "constant", "linear")


def require_small(rows: int) -> None:
    """Raises for more rows than an exact GP takes."""
    if rows > MAX_ROWS:
        raise ValueError(
            f"Expected at most {MAX_ROWS:,} training rows for an exact GP, whose time grows as their cube. "
            f"Received: {rows:,}. Use `bl.gp.SparseGP`, `bl.gp.deep_network` or "
            "`bl.RandomFeatureGaussianProcess`; in the command, `--method sparse-gp`, `deep-gp` or `sngp`."
        )


@register
class ExactGP(GaussianProcessLayer, NoiseFreePosterior):
    """An exact Gaussian process, as a layer that stores its training rows. It suits small data sets.

    `bl.gp.regression` and `bl.gp.classification` build and fit one in a single call. In your own network,
    `BayesianModel.fit_posterior(x, y)` conditions it on the data (Rasmussen and Williams, 2006):

        mean(x) = m(x) + k(x, X) C⁻¹ (y - m(X)),   variance(x) = k(x, x) - k(x, X) C⁻¹ k(X, x)

    Here C = k(X, X) + noise² / sample_weight, in float64. The same call sets the kernel's hyperparameters and
    the noise by marginal likelihood, unless they are fixed. Draws are pathwise (Wilson et al., 2020): a prior
    function from random features, corrected by the data, and rescaled to the exact variance.

    For classes it regresses on centred one-hot labels, and scales the result into logits by leave-one-out
    likelihood. Outside a `BayesianModel` the layer returns the mean. After random layers, such as dropout, X
    and the variance are computed with their noise off.

    Args:
        units: the number of outputs, which share the kernel and the noise.
        capacity: the most training rows that it can hold, up to 5,000. Fewer can be fitted without retracing.
        kernel: a name or an object from `bl.kernels`.
        mean: the mean function m. `"zero"`; `"constant"` or `"linear"`, fitted by generalised least squares;
            or a Keras layer or model from `[rows, width]` to `[rows, units]`.
        tuning_rows: the size of the random subset on which hyperparameters are chosen.
        num_features: the number of random features behind the draws. Means, variances and densities do not
            depend on it.
        seed: seeds those features.
    """

    def __init__(
        self,
        units: int = 1,
        *,
        capacity: int = 1000,
        kernel: Any = "rbf",
        mean: Any = "constant",
        tuning_rows: int = 1000,
        num_features: int = 1024,
        seed: int | None = 0,
        **kwargs: Any,
    ) -> None:
        require_count(capacity=capacity, tuning_rows=tuning_rows)
        require_small(capacity)
        super().__init__(units, kernel=kernel, num_features=num_features, feature_seed=seed, **kwargs)
        mean = keras.saving.deserialize_keras_object(mean) if isinstance(mean, dict) else mean
        if not isinstance(mean, keras.Layer) and mean not in _MEANS:
            raise ValueError(f"Expected `mean` to be one of {_MEANS} or a Keras layer. Received: {mean!r}")
        self.set_options(capacity=capacity, mean=mean, tuning_rows=tuning_rows, seed=seed)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        width = self.covariance.width
        for variable in self.covariance.weights:  # They follow the marginal likelihood, not an optimizer.
            variable.trainable = False
        if isinstance(self.mean, keras.Layer) and not self.mean.built:
            self.mean.build((None, width))

        def state(name: str, *shape: int | None, dtype: str = "float64") -> keras.Variable:
            return self.add_weight(shape, "zeros", dtype, trainable=False, autocast=False, name=name)

        # Rows beyond the data hold zeros in `alpha` and `root`, and so have no effect.
        self.rows = state("rows", self.capacity, width, dtype="float32")
        self.row_features = state("row_features", self.capacity, self.num_features, dtype="float32")
        self.alpha = state("alpha", self.capacity, self.units)
        self.root = state("root", self.capacity, self.capacity)
        self.row_noise = state("row_noise", self.capacity)
        self.coefficients = state("coefficients", 1 + (width if self.mean == "linear" else 0), self.units)
        self.log_gain = state("log_gain")
        self.log_evidence = state("log_evidence")

    def _basis(self, rows: tf.Tensor) -> tf.Tensor:
        ones = tf.ones_like(rows[:, :1], tf.float64)
        if self.mean == "linear":
            return tf.concat([ones, tf.cast(rows, tf.float64)], 1)
        return ones if self.mean == "constant" else 0 * ones

    def _given_mean(self, rows: tf.Tensor) -> tf.Tensor:
        if not isinstance(self.mean, keras.Layer):
            return tf.zeros([], tf.float64)
        values = self.mean(rows)
        if values.shape[1:] != [self.units]:
            raise ValueError(
                f"Expected `mean` to return shape (rows, {self.units}). Received: {values.shape}"
            )
        return tf.cast(values, tf.float64)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        noise_free = self.inputs_for_variance(inputs)
        joint = current_draw() is not None
        mean, variance, deviation = self.moments_for(noise_free, self.noise() if joint else Noise(), joint)
        if noise_free is not inputs:
            mean, _, _ = self.moments_for(inputs, Noise(), joint=False)
        return self.outputs_from(mean, variance, deviation)

    def draw(self, rows: tf.Tensor, noise: Noise, joint: bool) -> Moments:
        stored, root, gain = read(self.rows), read64(self.root), tf.exp(read64(self.log_gain))
        cross = self.covariance.matrix(rows, stored)
        trend = self._given_mean(rows) + self._basis(rows) @ read64(self.coefficients)
        mean = gain * (trend + cross @ read64(self.alpha))
        if not joint:
            return mean, tf.zeros_like(mean), tf.zeros_like(mean)
        whitened = cross @ root
        variance = gain**2 * tf.nn.relu(self.covariance.diagonal(rows)[:, None] - squares(whitened))
        # Matheron's rule: the prior function, less the GP's prediction from its own noisy values at the data.
        influence = tf.matmul(whitened, root, transpose_b=True)
        here, there = tf.cast(self.random_features.features(rows), tf.float64), read64(self.row_features)
        loadings = tf.concat([here - influence @ there, influence * read64(self.row_noise)], 1)
        loadings = tf.cast(with_variance(loadings, squares(loadings), variance), tf.float32)
        return mean, variance, loadings @ noise.normal([self.num_features + self.capacity, self.units])

    def posterior_weights(self) -> list[keras.Variable]:
        return [
            self.rows,
            self.row_features,
            self.alpha,
            self.root,
            self.row_noise,
            self.coefficients,
            self.log_gain,
            self.log_evidence,
        ]

    def clear_posterior(self) -> None:
        for variable in self.posterior_weights():
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def fit_posterior(self, batches: Iterable[PosteriorBatch], likelihood: Likelihood) -> None:
        if not isinstance(likelihood, Gaussian) and not likelihood.is_classification:
            raise ValueError(
                f"Expected a Gaussian likelihood, or one for classes, for an exact GP. Received: "
                f"{type(likelihood).__name__}. Use `bl.gp.SparseGP`, which takes any."
            )
        x, y, weight = self._collect(batches, likelihood)
        noise = None
        if isinstance(likelihood, Gaussian):
            targets = (y - likelihood.target_mean) / likelihood.target_scale
            if likelihood.given_scale is not None:
                noise = likelihood.given_scale / float(likelihood.target_scale.mean())
        else:
            targets = y - 1 / max(self.units, 2)
        rows = tf.constant(x, tf.float32)
        data = evidence.Observations(
            x, targets - self._given_mean(rows).numpy(), weight, self._basis(rows).numpy()
        )
        noise = evidence.maximise(self.covariance, data.at_most(self.tuning_rows), noise)
        solution = evidence.Solution(self.covariance.matrix(x).numpy(), data, noise)
        row_noise, log_gain = noise / np.sqrt(weight), 0.0
        if likelihood.is_classification:
            precision = np.sum(solution.root**2, 1, keepdims=True)
            left_out = (
                targets - solution.alpha / precision,
                np.maximum(1 / precision - row_noise[:, None] ** 2, 0),
            )
            log_gain = best_log_gain(*left_out, y, weight, likelihood)
        elif isinstance(likelihood, Gaussian) and likelihood.given_scale is None:
            likelihood.fit_noise(tf.ones(self.units) * (noise * likelihood.target_scale) ** 2)
        found: tuple[Any, ...] = (
            x,
            self.random_features.features(rows).numpy(),
            solution.alpha,
            solution.root,
            row_noise,
            solution.coefficients,
            log_gain,
            solution.log_evidence,
        )
        for variable, value in zip(self.posterior_weights(), found, strict=True):
            padded = np.zeros(variable.shape, variable.dtype)
            padded[tuple(map(slice, np.shape(value)))] = value
            variable.assign(padded)
        self.noise_free_posterior = True

    def _collect(self, batches: Iterable[PosteriorBatch], likelihood: Likelihood) -> list[np.ndarray]:
        """Inputs, targets and weights of the rows that have any weight, as float64."""
        parts, count = [], 0
        for inputs, y, weight in batches:
            if y is None:
                raise ValueError("Expected targets for an exact GP. Call `model.fit_posterior(x, y)`.")
            y = likelihood.targets(y, tf.TensorShape([*inputs.shape[:-1], self.units])).numpy()
            weight = np.broadcast_to(spread(weight, len(inputs.shape) - 1), inputs.shape[:-1]).ravel()
            arrays = (inputs.numpy().reshape(-1, inputs.shape[-1]), y.reshape(-1, self.units), weight)
            parts.append([array[weight > 0].astype(np.float64) for array in arrays])
            count += len(parts[-1][0])
            require_small(count)
            if count > self.capacity:
                raise ValueError(
                    f"Expected at most {self.capacity} training rows, the `capacity` of layer '{self.name}'. "
                    f"Received {count} or more. Raise `capacity`."
                )
        if not count:
            raise ValueError("Expected some rows with a sample weight above zero. Received none.")
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def best_log_gain(
    mean: np.ndarray, variance: np.ndarray, y: np.ndarray, weight: np.ndarray, likelihood: Likelihood
) -> float:
    """Of the factor from f to logits, given leave-one-out moments (Rasmussen and Williams 2006, 6.5)."""

    def loss(log_gain: float) -> float:
        moments = (np.exp(log_gain) * mean, np.exp(2 * log_gain) * variance)
        parameters = likelihood.parameters(*(tf.constant(value[:, None], tf.float32) for value in moments))
        return -float(weight @ likelihood.mixture_log_prob(parameters, tf.constant(y, tf.float32)).numpy())

    return scipy.optimize.minimize_scalar(loss, bounds=(0, math.log(50)), options={"xatol": 1e-2}).x
