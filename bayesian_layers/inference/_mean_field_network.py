"""The network that a mean-field posterior over a stock network's weights is saved and served as."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.inference._networks import WeightSamples
from bayesian_layers.model.update_prior import Term
from bayesian_layers.posteriors.base import read


@register
class MeanFieldNetwork(WeightSamples):
    """Runs the network at θ = m + scales ∘ ξ, with ξ ~ N(0, I), around one stored sample m.

    Args:
        places: of the weights that have scales, in `network.weights`.
    """

    def __init__(self, network: keras.Layer, *, places: Sequence[int], **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self._places = tuple(places)
        self.scales = [self.add_store(self.stacks[i].shape[1:], self.stacks[i].dtype) for i in places]

    def run_draw(self, inputs: Any) -> tf.Tensor:
        values, noise = self.sample(0), self.noise()
        for place, scale in zip(self._places, self.scales, strict=True):
            values[place] += tf.cast(noise.normal(scale.shape), scale.dtype) * scale
        return self.run(inputs, values)

    def posterior_as_prior(self) -> Iterator[Term]:
        for place, scale in zip(self._places, self.scales, strict=True):
            stack = self.stacks[place]
            before, spread = read(stack), tf.maximum(read(scale), 1e-8)

            def distance(now: Any = stack, mean: Any = before, spread: Any = spread) -> tf.Tensor:
                return tf.nn.l2_loss((read(now) - mean) / spread)

            yield distance, [stack]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "places": list(self._places)}
