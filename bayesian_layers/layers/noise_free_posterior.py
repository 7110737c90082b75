"""What a GP head does above random layers, such as dropout."""

from typing import Any

import tensorflow as tf

from bayesian_layers._draws.noise import current_draw
from bayesian_layers.layers.base import PosteriorLayer

_KEY = "noise_free_posterior"


class NoiseFreePosterior(PosteriorLayer):
    """A GP head whose posterior and variance come from the inputs that it gets with the network's noise off.

    A GP's variance measures the distance from its training inputs. Noise in the layers below moves the inputs
    further than a foreign row does, and most where activations are large, as on familiar rows. So only the
    head's mean sees that noise. The price is one more pass through the network for each batch.

    Attributes:
        noise_free_posterior: False after loading a file whose posterior was made from noisy inputs. The head
            then predicts as it did when it was saved, until the posterior is made again.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.noise_free_posterior = True

    def inputs_for_variance(self, inputs: tf.Tensor) -> tf.Tensor:
        """This call's inputs without noise: `inputs` itself if they have none. Call it first in `call`."""
        self.record_inputs(inputs)
        if (draw := current_draw()) is None:
            return inputs
        if draw.noise_free:
            draw.noise_free_inputs.setdefault(id(self), []).append(inputs)
            return inputs
        waiting = draw.noise_free_inputs.get(id(self))
        noise_free = waiting.pop(0) if waiting else inputs
        return noise_free if draw.noisy and self.noise_free_posterior else inputs

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.noise_free_posterior:
            store[_KEY] = 1

    def load_own_variables(self, store: Any) -> None:
        names = list(store.keys())
        super().load_own_variables({name: store[name] for name in names if name != _KEY})
        self.noise_free_posterior = _KEY in names
