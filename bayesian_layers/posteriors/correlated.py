"""Normal families with correlations between the entries of one tensor."""

import dataclasses
import math

import keras
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_count
from bayesian_layers._draws.noise import Noise
from bayesian_layers._registry import POSTERIORS
from bayesian_layers.posteriors.base import read
from bayesian_layers.posteriors.location_scale import LocationScale

MAX_FULL_SIZE = 4096  # 8 million parameters, and a 64 MB matrix in each step.


class _Correlated(LocationScale):
    """w = loc + scale ∘ z with z ~ N(0, C), over the n entries in row-major order.

    C has no units, so an optimizer's step changes it by the same proportion whatever the scales are.
    `distribution().distribution` is the multivariate Normal over the flattened weight.
    """

    def flat(self, loc: tf.Tensor, scale: tf.Tensor) -> tfd.Distribution:
        raise NotImplementedError

    def draw(self, noise: Noise) -> tf.Tensor:
        """z, `[n]`."""
        raise NotImplementedError

    def excess_and_log_det(self) -> tuple[tf.Tensor, tf.Tensor]:
        """diag(C) - 1, `[n]`, and log det C."""
        raise NotImplementedError

    def distribution(self) -> tfd.Distribution:
        flat = self.flat(tf.reshape(read(self.loc), [-1]), tf.reshape(self.scale(), [-1]))
        return tfd.TransformedDistribution(flat, tfp.bijectors.Reshape(list(self.shape), [self.size]))

    def sample(self, noise: Noise) -> tf.Tensor:
        return read(self.loc) + self.scale() * tf.reshape(self.draw(noise), self.shape)

    def kl(self, noise: Noise) -> tf.Tensor:
        """To an independent Normal prior: the mean-field KL, corrected for C without forming it."""
        prior = self.prior.distribution(self.distribution())
        if not isinstance(prior, tfd.Normal):
            return super().kl(noise)
        scale, (excess, log_det) = self.scale(), self.excess_and_log_det()
        each = tfd.Normal(read(self.loc), scale).kl_divergence(prior)
        each += tf.square(scale / prior.scale) * tf.reshape(excess, self.shape) / 2
        return tf.reduce_sum(each) - log_det / 2


@POSTERIORS.register("low-rank")
@dataclasses.dataclass(eq=False, kw_only=True)
class LowRank(_Correlated):
    """A Normal that captures the main correlations between a tensor's entries (Ong et al., 2018).

    Its name is `"low-rank"`. The covariance is diagonal plus low rank: w = loc + scale ∘ z, with z ~ N(0, I +
    UUᵀ).

    Args:
        rank: the number of columns of U.
        initial_scale: as in `Normal`.
    """

    rank: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(rank=self.rank)

    def build(self, layer: keras.Layer, spread: float) -> None:
        super().build(layer, spread)
        jitter = 0.1 / math.sqrt(self.size)  # U = 0 is a stationary point.
        self.directions = self.add_variable(layer, "directions", (self.size, self.rank), jitter=jitter)

    def flat(self, loc: tf.Tensor, scale: tf.Tensor) -> tfd.Distribution:
        factor = scale[:, None] * read(self.directions)
        return tfd.MultivariateNormalDiagPlusLowRankCovariance(loc, tf.square(scale), factor)

    def draw(self, noise: Noise) -> tf.Tensor:
        return noise.normal([self.size]) + tf.linalg.matvec(read(self.directions), noise.normal([self.rank]))

    def excess_and_log_det(self) -> tuple[tf.Tensor, tf.Tensor]:
        directions = read(self.directions)
        gram = tf.eye(self.rank) + tf.matmul(directions, directions, transpose_a=True)
        return tf.reduce_sum(tf.square(directions), 1), tf.linalg.logdet(gram)


@POSTERIORS.register("full-covariance")
class FullCovariance(_Correlated):
    """A Normal with any correlations between a tensor's entries, for tensors of up to 4,096 entries.

    Its name is `"full-covariance"`. w = loc + scale ∘ z with z ~ N(0, LLᵀ), where L is lower triangular with
    a unit diagonal.

    Args:
        initial_scale: as in `Normal`.
    """

    def build(self, layer: keras.Layer, spread: float) -> None:
        if self.size > MAX_FULL_SIZE:
            raise ValueError(
                f"Expected at most {MAX_FULL_SIZE} entries in a weight with a full covariance. Received "
                f"{self.size} in '{self.name}' of layer '{layer.name}'. Use posterior='low-rank'."
            )
        super().build(layer, spread)
        self.triangle = self.add_variable(layer, "triangle", (self.size * (self.size + 1) // 2,))

    def _below_diagonal(self) -> tf.Tensor:
        return tf.linalg.set_diag(tfp.math.fill_triangular(read(self.triangle)), tf.zeros([self.size]))

    def flat(self, loc: tf.Tensor, scale: tf.Tensor) -> tfd.Distribution:
        return tfd.MultivariateNormalTriL(loc, scale[:, None] * (tf.eye(self.size) + self._below_diagonal()))

    def draw(self, noise: Noise) -> tf.Tensor:
        standard = noise.normal([self.size])
        return standard + tf.linalg.matvec(self._below_diagonal(), standard)

    def excess_and_log_det(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.reduce_sum(tf.square(self._below_diagonal()), 1), tf.zeros([])
