"""A Gaussian code for each row: the middle of a variational autoencoder."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_choice, require_count
from bayesian_layers._config import register
from bayesian_layers._draws.context import CallContext
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.maps import Shape
from bayesian_layers.posteriors.base import read
from bayesian_layers.priors import base as priors

MIN_DEVIATION = 1e-5


@dataclasses.dataclass
class ImportanceWeights(CallContext):
    """While it is active, each `LatentGaussian` that is called records log p(z) - log q(z | x), `[rows]`."""

    log_weights: list[tf.Tensor] = dataclasses.field(default_factory=list)


@register
class LatentGaussian(VariationalLayer):
    """The latent layer of a variational autoencoder: it encodes each row as a Gaussian, and draws from it.

    ```python
    encoder = [keras.layers.Dense(32, activation="relu"), bl.LatentGaussian(2)]
    decoder = [keras.layers.Dense(32, activation="relu"), keras.layers.Dense(8)]
    autoencoder = bl.BayesianModel(keras.Sequential([keras.Input((8,)), *encoder, *decoder]), "gaussian")
    autoencoder.compile("adam")
    autoencoder.fit(x, x, epochs=20)
    ```

    A dense layer inside it computes μ and L, and the output is a code z ~ q(z | x) = N(μ, LLᵀ) (Kingma and
    Welling, 2014). The loss gains the mean over rows of KL(q(z | x) ‖ prior), which is not divided by N.
    `kl_weight` and `KLAnnealing` multiply it. Inputs of more than two axes get a code at each position, and a
    row's KL is the sum over the positions that are not masked.

    Args:
        units: the width of z.
        covariance: `"diagonal"`, or `"full"` for a lower-triangular L.
        prior: a TFP distribution over z or over each entry; or `"normal"` or `"cauchy"`, or their objects
            from `bl.priors`. The KL to independent Normals is exact, and to any other is estimated from z.
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    def __init__(
        self, units: int, *, covariance: str = "diagonal", prior: Any = "normal", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_count(units=units)
        require_choice("covariance", covariance, ("diagonal", "full"))
        self.set_options(units=units, covariance=covariance)
        self.given_prior = priors.get(prior)
        if not isinstance(self.given_prior, priors.Normal | priors.Cauchy | priors.Fixed):
            raise ValueError(
                f"Expected a Normal, a Cauchy or a TFP distribution as the prior. Received: {prior!r}"
            )
        with tf.init_scope():
            shape = tuple(self.prior.batch_shape + self.prior.event_shape)
            fits = shape == (units,) or (shape in ((), (1,)) and self.prior.event_shape.rank == 0)
        if not fits:
            raise ValueError(
                f"Expected a prior over one entry or over all {units}. Received one of shape {shape}"
            )
        scales = units if covariance == "diagonal" else units * (units + 1) // 2
        start = keras.initializers.GlorotUniform(self.seed)
        self.projection = keras.layers.Dense(
            units + scales, kernel_initializer=start, dtype="float32", name="projection"
        )
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.projection.build(input_shape)

    @property
    def prior(self) -> tfd.Distribution:
        """The prior, over z or over each of its entries."""
        return self.given_prior.distribution(None)

    def distribution(self, inputs: Any) -> tfd.Distribution:
        """Returns q(z | x) as a TFP distribution.

        Args:
            inputs: a batch of this layer's inputs.
        """
        loc, diagonal, lower = self._parameters(inputs)
        if lower is None:
            return tfd.MultivariateNormalDiag(loc, diagonal)
        return tfd.MultivariateNormalTriL(loc, lower)

    def _parameters(self, inputs: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """μ, the diagonal of L, and all of L if it is not diagonal."""
        projected = self.projection(inputs)
        loc, raw = projected[..., : self.units], projected[..., self.units :]
        if self.covariance == "diagonal":
            return loc, tf.nn.softplus(raw) + MIN_DEVIATION, None
        lower = tfp.math.fill_triangular(raw)
        diagonal = tf.nn.softplus(tf.linalg.diag_part(lower)) + MIN_DEVIATION
        # XLA cannot compile the gradient of `set_diag` for a batch whose size it learns as it runs.
        return loc, diagonal, tf.where(tf.eye(self.units, dtype=tf.bool), diagonal[..., None], lower)

    def call(self, inputs: tf.Tensor, mask: Any = None, training: bool | None = None) -> tf.Tensor:
        loc, diagonal, lower = self._parameters(inputs)
        noise, shape = self.noise(shared=False), keras.ops.shape(loc)
        if noise.shared_by_rows:
            standard = tf.math.ndtri(noise.uniform_by_position(shape[1:]))
        else:
            standard = noise.normal(shape)
        if lower is None:
            code, deviation = loc + diagonal * standard, diagonal
        else:
            code, deviation = loc + tf.reduce_sum(lower * standard[..., None, :], -1), tf.norm(lower, axis=-1)
        kl = _by_row(self._kl(code, loc, deviation, diagonal), mask)
        if recorder := ImportanceWeights.current():
            log_posterior = tf.reduce_sum(tfd.Normal(0.0, 1.0).log_prob(standard) - tf.math.log(diagonal), -1)
            recorder.log_weights.append(_by_row(self._log_prior(code) - log_posterior, mask))
        weight = self.kl_weight * (read(self.kl_scale.annealing) if training else 1.0)
        self.add_loss(weight * tf.reduce_sum(kl) / tf.cast(tf.maximum(shape[0], 1), tf.float32))
        return tf.cast(code, self.compute_dtype)

    def _kl(self, code: tf.Tensor, loc: tf.Tensor, deviation: tf.Tensor, diagonal: tf.Tensor) -> tf.Tensor:
        """-entropy - E log prior(z), for each code. `deviation` is that of each entry by itself."""
        prior = self.prior
        prior = prior.distribution if isinstance(prior, tfd.Independent) else prior
        if isinstance(prior, tfd.Normal):
            surprise = tf.reduce_sum(tfd.Normal(loc, deviation).cross_entropy(prior), -1)
        else:
            surprise = -self._log_prior(code)
        return surprise - tf.reduce_sum(tfd.Normal(loc, diagonal).entropy(), -1)

    def _log_prior(self, code: tf.Tensor) -> tf.Tensor:
        prior = self.prior
        return prior.log_prob(code) if prior.event_shape.rank else tf.reduce_sum(prior.log_prob(code), -1)

    def kl(self) -> tf.Tensor:
        """Zero: the layer's weights are not random. The codes' KL is in `losses` after a call."""
        return tf.zeros([])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"prior": keras.saving.serialize_keras_object(self.given_prior)}


def _by_row(values: tf.Tensor, mask: Any) -> tf.Tensor:
    """Sums a value for each code over the positions of a row that are not masked."""
    if mask is not None and len(mask.shape) == len(values.shape):
        values = tf.where(tf.cast(mask, tf.bool), values, 0.0)
    return tf.reduce_sum(values, list(range(1, len(values.shape))))
