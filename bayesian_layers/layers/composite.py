"""What the separable convolutions and attention share: they are made of several linear layers."""

from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.linear import LinearLayer, by_keyword
from bayesian_layers.priors import base as priors

_PRIORS = ("prior", "bias_prior")
_FOR_PARTS = (*_PRIORS, "posterior", "bias_posterior", "ensemble_size", "factor_initializer")


class Composite(VariationalLayer):
    """A subclass of the stock layer that it `replaces`, with a layer of ours for each linear part.

    It takes the stock layer's arguments, and those of its parts' family, which go to every part. Each part
    has its own `posterior`, and adds its own KL to the loss.
    """

    replaces: ClassVar[type]
    is_random = False  # Its parts may be.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _FOR_PARTS if name in kwargs}
        options |= {name: priors.get(options[name]) for name in _PRIORS if options.get(name) is not None}
        super().__init__(**by_keyword(self.replaces, args, kwargs))
        self._part_options = options

    def make_part(self, kind: type[LinearLayer], *args: Any, **kwargs: Any) -> LinearLayer:
        """A part with this layer's options, and noise of its own. Assign it before making the next."""
        seed = self.seed
        if seed is not None:
            seed = int(np.random.default_rng([abs(seed), len(self.parts())]).integers(2**31))
        shared = {
            name: getattr(self, name) for name in ("num_examples", "kl_weight", "stochastic", "trainable")
        }
        part = kind(*args, **{**kwargs, **self._part_options, **shared}, seed=seed)
        if hasattr(part, "ensemble_size"):
            self.ensemble_size = part.ensemble_size
        return part

    def parts(self) -> list[LinearLayer]:
        return layers_of(self, LinearLayer)

    def kl(self) -> tf.Tensor:
        return tf.add_n([part.kl() for part in self.parts()])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | keras.saving.serialize_keras_object(dict(self._part_options))
