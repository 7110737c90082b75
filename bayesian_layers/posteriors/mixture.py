"""A family with several modes."""

import dataclasses

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_count
from bayesian_layers._draws.noise import Noise
from bayesian_layers._registry import POSTERIORS
from bayesian_layers.posteriors.base import read
from bayesian_layers.posteriors.location_scale import LocationScale


@POSTERIORS.register("mixture")
@dataclasses.dataclass(eq=False, kw_only=True)
class Mixture(LocationScale):
    """An equal mixture of mean-field Normals, for a posterior with several modes.

    Its name is `"mixture"`. A draw takes one component for the whole tensor, and each tensor chooses
    independently. Component k is N(loc + offset_k, scale_k²). The offsets are centred, so `loc` is the mean,
    and they start about one initial scale apart.

    Args:
        components: the number of Normals.
        initial_scale: as in `Normal`.
    """

    components: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(components=self.components)

    def scale_shape(self) -> tuple[int, ...]:
        return (self.components, *self.shape)

    def build(self, layer: keras.Layer, spread: float) -> None:
        super().build(layer, spread)
        jitter = self.initial_scale or spread
        self.offsets = self.add_variable(layer, "offsets", self.scale_shape(), jitter=jitter)

    def _locations(self) -> tf.Tensor:
        offsets = read(self.offsets)
        return read(self.loc) + offsets - tf.reduce_mean(offsets, 0)

    def distribution(self) -> tfd.Distribution:
        components = tfd.Independent(tfd.Normal(self._locations(), self.scale()), len(self.shape))
        return tfd.MixtureSameFamily(tfd.Categorical(tf.zeros([self.components])), components)

    def sample(self, noise: Noise) -> tf.Tensor:
        chances = noise.uniform([self.components])  # With the noise off they tie, which gives the mean.
        choice = tf.linalg.normalize(tf.cast(tf.equal(chances, tf.reduce_max(chances)), tf.float32), 1)[0]
        loc, scale = (tf.tensordot(choice, value, 1) for value in (self._locations(), self.scale()))
        return loc + scale * noise.normal(self.shape)

    def kl(self, noise: Noise) -> tf.Tensor:
        """The KL of the mixture itself, from one draw of each component."""
        posterior = self.distribution()
        values = self._locations() + self.scale() * noise.normal(self.scale_shape())
        log_prior = self.prior.distribution(posterior).log_prob(values)
        return (tf.reduce_sum(posterior.log_prob(values)) - tf.reduce_sum(log_prior)) / self.components
