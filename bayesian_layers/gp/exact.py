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
from bayesian_layers.gp.scaling import NeutralAtZero
from bayesian_layers.gp.solutions import Levels, Observations, Solution
from bayesian_layers.kernels.column_scales import column_scales, has_one_unit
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


class _TargetLevels(NeutralAtZero):
    """How each target of a regression differs from the others, as logarithms of factors."""

    def __init__(self, capacity: int, units: int) -> None:
        super().__init__()
        self.log_gain = self.add_zeros("target_log_gain", units, dtype="float64")
        self.log_noise = self.add_zeros("target_log_noise", units, dtype="float64")
        self.log_precision = self.add_zeros("target_log_precision", capacity, units, dtype="float64")
        self.are_alike = False  # Once that is known, the outputs share the work of a draw.
        self.built = True

    def compare(self) -> None:
        self.are_alike = not any(variable.numpy().any() for variable in self.weights)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.compare()


@register
class ExactGP(GaussianProcessLayer, NoiseFreePosterior):
    """An exact Gaussian process, as a layer that stores its training rows. It suits small data sets.

    `bl.gp.regression` and `bl.gp.classification` build and fit one in a single call. In your own network,
    `BayesianModel.fit_posterior(x, y)` conditions it on the data (Rasmussen and Williams, 2006):

        mean(x) = m(x) + k(x, X) C⁻¹ (y - m(X)),   variance(x) = k(x, x) - k(x, X) C⁻¹ k(X, x)

    Here C = k(X, X) + noise² / sample_weight, in float64. The same call sets the kernel's hyperparameters and
    each target's noise by marginal likelihood, unless they are fixed. Inputs need no scaling.

    Draws are pathwise (Wilson et al., 2020): a prior function from random features, corrected by the data,
    and rescaled to the exact variance.

    For classes it regresses on centred one-hot labels, and scales the result into logits by leave-one-out
    likelihood. Outside a `BayesianModel` the layer returns the mean. After random layers, such as dropout, X
    and the variance are computed with their noise off.

    Args:
        units: the number of outputs. They share the length scales. In regression each has its own amplitude
            and noise.
        capacity: the most training rows that it can hold, up to 5,000. Fewer can be fitted without retracing.
        kernel: a name or an object from `bl.kernels`.
        mean: the mean function m. `"zero"`; `"constant"` or `"linear"`, fitted by generalised least squares;
            or a Keras layer or model from `[rows, width]` to `[rows, units]`.
        tuning_rows: the size of the random subset on which hyperparameters are chosen.
        num_features: the number of random features behind the draws. Means, variances and densities do not
            depend on it.
        seed: seeds those features.
    """

    fits_noise = True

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
        self.target_levels = _TargetLevels(self.capacity, self.units)

    @property
    def takes_origins(self) -> bool:
        """Whether the model may subtract origins from the inputs and targets: a fitted mean absorbs them."""
        return self.mean in ("constant", "linear") and not self.fingerprint.numpy()

    def _basis(self, rows: tf.Tensor) -> tf.Tensor:
        ones = tf.ones_like(rows[:, :1], tf.float64)
        if self.mean == "linear":
            return tf.concat([ones, tf.cast(rows, tf.float64)], 1)
        return ones if self.mean == "constant" else 0 * ones

    def _given_mean(self, rows: tf.Tensor) -> tf.Tensor:
        if not isinstance(self.mean, keras.Layer):
            return tf.zeros([], tf.float64)
        values = self.mean(tf.cast(rows, self.mean.compute_dtype))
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
        given, rows, levels = self._given_mean(rows), self.input_scaling.apply(rows), self.target_levels
        root, gain = read64(self.root), tf.exp(read64(self.log_gain))
        cross = self.covariance.matrix(rows, read(self.rows))
        mean = gain * (given + self._basis(rows) @ read64(self.coefficients) + cross @ read64(self.alpha))
        if not joint:
            return mean, tf.zeros_like(mean), tf.zeros_like(mean)
        whitened, precision = cross @ root, tf.exp(read64(levels.log_precision))
        left = tf.nn.relu(self.covariance.diagonal(rows)[:, None] - tf.square(whitened) @ precision)
        variance = tf.square(gain * tf.exp(read64(levels.log_gain))) * left
        here, there = tf.cast(self.random_features.features(rows), tf.float64), read64(self.row_features)

        def loadings(unit: int) -> tf.Tensor:
            """Matheron's rule: the prior function, less the prediction from its noisy values at X."""
            influence = tf.matmul(whitened * precision[:, unit], root, transpose_b=True)
            row_noise = read64(self.row_noise) * tf.exp(read64(levels.log_noise)[unit])
            found = tf.concat([here - influence @ there, influence * row_noise], 1)
            return tf.cast(with_variance(found, squares(found), variance[:, unit, None]), tf.float32)

        normals = noise.normal([self.num_features + self.capacity, self.units])
        if levels.are_alike:
            return mean, variance, loadings(0) @ normals
        return mean, variance, tf.concat([loadings(u) @ normals[:, u, None] for u in range(self.units)], 1)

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
            *self.target_levels.weights,
            *self.input_scaling.weights,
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
        inputs, y, weight = self._collect(batches, likelihood)
        self._fit_scaling(inputs)
        x, noise, is_regression = self.scaled(inputs), None, isinstance(likelihood, Gaussian)
        if isinstance(likelihood, Gaussian):
            targets = (y - likelihood.target_mean) / likelihood.target_scale
            if likelihood.given_scale is not None:
                noise = likelihood.given_scale / likelihood.target_scale.astype(np.float64)
        else:
            targets = y - 1 / max(self.units, 2)
        rows, given = tf.constant(x, tf.float32), self._given_mean(tf.constant(inputs)).numpy()
        data = Observations(x, targets - given, weight, self._basis(rows).numpy())
        levels = evidence.maximise(
            self.covariance, data.at_most(self.tuning_rows), noise, own_noise=is_regression, own_gain=True
        )
        solution, log_gain = Solution(self.covariance.matrix(x).numpy(), data, levels), 0.0
        if not is_regression:
            precision = np.sum(solution.root**2, 1, keepdims=True)
            variance = np.maximum(1 / precision - levels.noise**2 / weight[:, None], 0)
            log_gain = best_log_gain(targets - solution.alpha / precision, variance, y, weight, likelihood)
        elif noise is None:
            likelihood.fit_noise((levels.noise * likelihood.target_scale) ** 2)
        self._store(data, solution, levels, log_gain)

    def _fit_scaling(self, x: np.ndarray) -> None:
        """Each input's own length scale takes up its unit. A shared one needs the units made alike."""
        kernel = self.covariance
        keeps_units = kernel.per_input or kernel.is_in_given_units or has_one_unit(x)
        scale = np.ones(x.shape[1]) if keeps_units else column_scales(x)
        self.input_scaling.assign(kernel.origin_for(x), scale)

    def _store(self, data: Observations, solution: Solution, levels: Levels, log_gain: float) -> None:
        ratio, each = levels.noise / levels.gain, np.ones(self.units)
        found: list[tuple[keras.Variable, Any]] = [
            (self.rows, data.x),
            (self.row_features, self.random_features.features(data.x).numpy()),
            (self.alpha, solution.alpha),
            (self.root, solution.root),
            (self.row_noise, ratio[0] / np.sqrt(data.weight)),
            (self.coefficients, solution.coefficients),
            (self.log_gain, log_gain),
            (self.log_evidence, solution.log_evidence),
            (self.target_levels.log_gain, np.log(levels.gain) * each),
            (self.target_levels.log_noise, np.log(ratio / ratio[0]) * each),
            (self.target_levels.log_precision, np.log(solution.precision) * each),
        ]
        for variable, value in found:
            padded = np.zeros(variable.shape, variable.dtype)
            padded[tuple(map(slice, np.shape(value)))] = value
            variable.assign(padded)
        self.target_levels.compare()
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
