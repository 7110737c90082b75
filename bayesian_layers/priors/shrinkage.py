"""Priors with a spike at zero and heavy tails, which drive unneeded weights to zero. Their KL is sampled."""

import dataclasses

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_positive
from bayesian_layers._registry import PRIORS
from bayesian_layers.priors.base import Prior


@PRIORS.register("scale-mixture")
@dataclasses.dataclass(eq=False, kw_only=True)
class ScaleMixture(Prior):
    """A spike-and-slab prior of two Normals, which drives unneeded weights to zero (Blundell et al., 2015).

    Its name is `"scale-mixture"`. Each entry has wide_share · N(0, wide²) + (1 - wide_share) · N(0, narrow²).

    Args:
        wide: the standard deviation of the slab.
        narrow: the standard deviation of the spike.
        wide_share: the probability of the slab.
    """

    wide: float = 1.0
    narrow: float = 0.05
    wide_share: float = 0.5

    def __post_init__(self) -> None:
        require_positive(wide=self.wide, narrow=self.narrow)
        if not 0 < self.wide_share < 1:
            raise ValueError(f"Expected `wide_share` between 0 and 1. Received: {self.wide_share!r}")

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        shares = tfd.Categorical(probs=[self.wide_share, 1 - self.wide_share])
        return tfd.MixtureSameFamily(shares, tfd.Normal(0.0, [float(self.wide), float(self.narrow)]))


class _CappedHorseshoe(tfd.Horseshoe):
    """The density has a pole at zero, on which a float32 draw can land. It is cut off at 1e-6 scales."""

    def log_prob(self, value: tf.Tensor, name: str = "log_prob") -> tf.Tensor:
        return super().log_prob(tf.maximum(tf.abs(value), 1e-6 * self.scale), name)


@PRIORS.register("horseshoe")
@dataclasses.dataclass(eq=False)
class Horseshoe(Prior):
    """A sparsity prior, which shrinks most weights to zero and spares large ones (Carvalho et al., 2009).

    Its name is `"horseshoe"`. Each entry has w ~ N(0, (λ · scale)²) with λ ~ HalfCauchy(0, 1). λ is
    integrated out, by TFP's approximation of the marginal density.

    Args:
        scale: the global scale. A smaller one shrinks more.
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        require_positive(scale=self.scale)

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        return _CappedHorseshoe(float(self.scale))
