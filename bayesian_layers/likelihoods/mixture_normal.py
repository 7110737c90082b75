"""A mixture of Normals, for targets with several modes."""

from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_count
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods.numeric import RealValued, positive

# Of a component, in the network's units. Without it, one could narrow for ever on a value that repeats.
MIN_COMPONENT_SCALE = 1e-3


@LIKELIHOODS.register("mixture")
class MixtureNormal(RealValued):
    """For numbers with several modes, or with skew: a mixture density network (Bishop, 1994).

    Its name is `"mixture"`. The network outputs the components' locations, then their scales before a
    softplus, then their logits. The locations are offsets from evenly spaced quantiles of N(0, 1), so that
    the components start apart.

    Args:
        components: the number of Normals for each target.
        **kwargs: `target_mean`, `target_scale` and `ignore_nan`, as in `Gaussian`.
    """

    def __init__(self, components: int = 5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_count(components=components)
        self.components, self.per_target = int(components), 3 * int(components)

    def standard_parts(self, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        loc, scale, logits = tf.split(self.by_target(outputs), 3, -1)
        starts = special.ndtri((np.arange(self.components) + 0.5) / self.components).astype(np.float32)
        return loc + starts, positive(scale, MIN_COMPONENT_SCALE), logits

    def part_sizes(self, count: int) -> tuple[int, int]:
        return self.components, self.components

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        loc, scale, logits = tf.split(parameters, 3, -1)
        return tfd.MixtureSameFamily(tfd.Categorical(logits), tfd.Normal(loc, scale))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "components": self.components}
