"""A family of free shape: a normalising flow."""

import dataclasses
import functools
import math

import keras
import tensorflow as tf
from tensorflow_probability import bijectors as tfb
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_count
from bayesian_layers._draws.noise import Noise
from bayesian_layers._registry import POSTERIORS
from bayesian_layers.posteriors.base import read
from bayesian_layers.posteriors.location_scale import LocationScale


@POSTERIORS.register("real-nvp")
@dataclasses.dataclass(eq=False, kw_only=True)
class RealNVP(LocationScale):
    """A normalising flow, for a posterior that is far from Normal (Dinh et al., 2017).

    Its name is `"real-nvp"`. w = loc + scale ∘ f(ε), where f is a Real NVP flow over the flattened tensor.
    Its couplings take turns to scale and shift one half of the entries by a function of the other half. f
    starts as the identity, so training starts from the mean-field Normal. The KL is estimated from one draw.

    Args:
        couplings: the number of coupling layers.
        hidden_units: the width of each coupling's tanh network. A coupling has 1.5 times that many variables
            for each entry.
        initial_scale: as in `Normal`.
    """

    couplings: int = 4
    hidden_units: int = 8
    has_moments = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(couplings=self.couplings, hidden_units=self.hidden_units)

    def build(self, layer: keras.Layer, spread: float) -> None:
        super().build(layer, spread)
        self._networks = []
        half, width = self.size // 2, self.hidden_units
        for number in range(self.couplings if half else 0):
            given = self.size - half if number % 2 else half
            add = functools.partial(self.add_variable, layer)
            network = (
                add(f"coupling{number}_in", (given, width), jitter=1 / math.sqrt(given)),
                add(f"coupling{number}_bias", (width,)),
                add(f"coupling{number}_out", (width, 2 * (self.size - given))),
            )
            self._networks.append((-given if number % 2 else given, network))  # Negative: the last entries.

    def _bijector(self) -> tfb.Bijector:
        steps = [
            tfb.RealNVP(num_masked=given, shift_and_log_scale_fn=functools.partial(_couple, *map(read, net)))
            for given, net in self._networks
        ]
        loc, scale = (tf.reshape(value, [-1]) for value in (read(self.loc), self.scale()))
        steps += [tfb.Scale(scale), tfb.Shift(loc), tfb.Reshape(list(self.shape), [self.size])]
        return tfb.Chain(steps[::-1])

    def distribution(self) -> tfd.Distribution:
        return tfd.TransformedDistribution(tfd.Sample(tfd.Normal(0.0, 1.0), self.size), self._bijector())

    def sample(self, noise: Noise) -> tf.Tensor:
        return self._bijector().forward(noise.normal([self.size]))

    def kl(self, noise: Noise) -> tf.Tensor:
        """-entropy(ε) - log |det ∂w/∂ε| - log prior(w), at one draw. The flow is never inverted."""
        posterior, standard = self.distribution(), noise.normal([self.size])
        entropy = posterior.distribution.entropy() + posterior.bijector.forward_log_det_jacobian(standard, 1)
        log_prior = self.prior.distribution(posterior).log_prob(posterior.bijector.forward(standard))
        return -entropy - tf.reduce_sum(log_prior)


def _couple(
    first: tf.Tensor, bias: tf.Tensor, second: tf.Tensor, given: tf.Tensor, _: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The shift, and a log-scale kept within ±1 so that a chain of couplings cannot overflow."""
    hidden = tf.tanh(tf.linalg.matvec(first, given, transpose_a=True) + bias)
    shift, log_scale = tf.split(tf.linalg.matvec(second, hidden, transpose_a=True), 2, -1)
    return shift, tf.tanh(log_scale)
