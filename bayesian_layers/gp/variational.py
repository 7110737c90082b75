"""GP layers of the form f(x) = ψ(x) v, with a N(0, I) prior and a Gaussian posterior on v."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_choice, require_positive
from bayesian_layers._draws.noise import Noise
from bayesian_layers.gp.base import SMALLEST_VARIANCE, GaussianProcessLayer, Moments, squares
from bayesian_layers.gp.scaling import is_standard, learned_columns
from bayesian_layers.kernels.column_scales import column_scales, has_one_unit
from bayesian_layers.layers.base import VariationalLayer, trainable
from bayesian_layers.posteriors.base import read


class VariationalGP(GaussianProcessLayer, VariationalLayer):
    """Training draws each row's f from its own marginal; inference draws one v for all rows.

    Args:
        posterior: `"full"`, one full covariance that the outputs share; or `"diagonal"`, an independent
            variance for each entry of v, which is cheaper and does not grow away from the data.
        initial_scale: the posterior's standard deviation at the start.
    """

    def __init__(self, units: int, posterior: str, initial_scale: float, **kwargs: Any) -> None:
        super().__init__(units, feature_seed=kwargs.get("seed"), **kwargs)
        require_choice("posterior", posterior, ("full", "diagonal"))
        require_positive(initial_scale=initial_scale)
        self.set_options(initial_scale=initial_scale)
        self.family = posterior

    def build_weights(self, size: int) -> None:
        """Creates the posterior of v, `[size, units]`."""
        full = self.family == "full"
        start = keras.initializers.RandomNormal(stddev=0.1, seed=self.seed)
        self.loc = self.add_weight((size, self.units), start, name="loc", autocast=False)
        self.raw_scale = self.add_weight(
            (size, 1 if full else self.units), "zeros", name="raw_scale", autocast=False
        )
        if full:
            self.raw_lower = self.add_weight((size, size), "zeros", name="raw_lower", autocast=False)
        self.add_kl_loss(self.loc)

    @property
    def needs_adapting(self) -> bool:
        """Whether the layer is as it was built: not trained, not adapted, and not set by hand."""
        state = [self.raw_scale, *self.input_scaling.weights, *self.covariance.weights] if self.built else []
        return self.trainable and not any(np.any(variable.numpy()) for variable in state)

    @property
    def takes_origins(self) -> bool:
        """Whether the model may still subtract an origin from the inputs."""
        return self.needs_adapting

    def adapt_to_inputs(self, sample: Any) -> None:
        """Fits the layer to the units of its inputs, `[rows, ..., width]`. The first `fit` calls it."""
        x = np.asarray(sample, np.float64)
        self.fit_scaling(x.reshape(-1, x.shape[-1]))

    def fit_scaling(self, x: np.ndarray) -> None:
        """Standardises inputs like `x`, unless the kernel is in their units. Near that, it only shrinks."""
        kernel, scale = self.covariance, column_scales(x)
        if kernel.is_in_given_units:
            scale = np.ones_like(scale)
        elif not kernel.per_input and has_one_unit(x):
            scale = np.full_like(scale, np.sqrt(np.mean(x.var(0))) or 1.0)
        # Features that start narrow grow in training, so they are never stretched.
        scale = np.where(learned_columns(self, x.shape[1]), np.maximum(scale, 1), scale)
        if is_standard(x, scale):
            self.input_scaling.assign(np.zeros_like(scale), np.maximum(scale, 1))
        else:
            self.input_scaling.assign(kernel.origin_for(x), scale)

    def _log_scale(self) -> tf.Tensor:
        return tf.clip_by_value(read(self.raw_scale), -20, 20) + tf.math.log(float(self.initial_scale))

    def _scale(self) -> tf.Tensor:
        """The entries' standard deviations; or, lower triangular, a square root of the covariance."""
        scale = tf.exp(self._log_scale())
        if self.family == "diagonal":
            return scale
        lower = tf.linalg.band_part(read(self.raw_lower), -1, 0) / scale.shape[0] ** 0.25
        return tf.linalg.set_diag(lower, scale[:, 0])

    def set_posterior(self, loc: np.ndarray, root: np.ndarray) -> None:
        """Sets a full posterior from its mean and the lower triangular root of its covariance."""
        self.loc.assign(loc)
        self.raw_scale.assign(np.log(np.diag(root) / self.initial_scale)[:, None])
        self.raw_lower.assign(np.tril(root, -1) * len(root) ** 0.25)

    @property
    def posterior(self) -> tfd.Distribution:
        """The posterior of vᵀ: one multivariate Normal for each output."""
        if not self.built:
            raise AttributeError(f"Layer '{self.name}' has no posterior until it is built.")
        if self.family == "full":
            return tfd.MultivariateNormalTriL(tf.transpose(read(self.loc)), self._scale())
        return tfd.MultivariateNormalDiag(tf.transpose(read(self.loc)), tf.transpose(self._scale()))

    def kl(self) -> tf.Tensor:
        copies, log_scale = self.units if self.family == "full" else 1, self._log_scale()
        spread = tf.nn.l2_loss(self._scale()) - tf.reduce_sum(log_scale + 0.5)
        return tf.nn.l2_loss(read(self.loc)) + copies * spread

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        noise = self.begin_call(inputs, training)
        return self.outputs_from(*self.moments_for(inputs, noise, joint=noise.shared_by_rows or not training))

    def combine(self, basis: tf.Tensor, noise: Noise, joint: bool, unexplained: Any = 0.0) -> Moments:
        """f for ψ = `basis`. `unexplained` joins the variance; in a joint draw the caller adds its noise."""
        mean, scale = basis @ read(self.loc), self._scale()
        if self.family == "full":
            basis, scale = basis @ scale, 1.0
            variance = squares(basis) + unexplained
        else:
            variance = tf.square(basis) @ tf.square(scale) + unexplained
        if joint:
            return mean, variance, basis @ (scale * noise.normal(self.loc.shape))
        return mean, variance, tf.sqrt(variance + SMALLEST_VARIANCE) * noise.normal(tf.shape(mean))

    def posterior_variables(self) -> list[keras.Variable]:
        return [self.loc, *self.weights_by_role()["scale"]]

    @contextlib.contextmanager
    def open_for_update(self) -> Iterator[None]:
        """The posterior is of coefficients, whose meaning rests on the kernel and on any inducing points."""
        own = {id(variable) for variable in self.posterior_variables()}
        with trainable([v for v in self.trainable_weights if id(v) not in own], False):
            yield

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return {"scale": [self.raw_scale, *([self.raw_lower] if self.family == "full" else [])]}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "posterior": self.family}
