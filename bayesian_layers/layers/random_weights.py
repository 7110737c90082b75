"""Layers whose KL is that of their random weights."""

from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.posteriors import RandomWeight
from bayesian_layers.posteriors import base as posteriors
from bayesian_layers.priors import base as priors


class RandomWeightLayer(VariationalLayer):
    """A layer that shows the posterior, the prior and the KL of its `random_weights`."""

    def set_distributions(self, posterior: Any, prior: Any) -> None:
        """Takes the `posterior` and `prior` arguments, and saves them with the layer."""
        self.family = posteriors.get(posterior)
        default = self.default_prior()
        self.given_prior = default if prior is None else priors.get(prior)
        differs = type(self.given_prior) is not type(default) or vars(self.given_prior) != vars(default)
        # A copy of a layer, made from its config, gets the default as a dict.
        self.has_own_prior = differs or not isinstance(prior, str | dict | None)

    @property
    def is_random(self) -> bool:
        return any(weight.is_random for weight in self.random_weights()) if self.built else True

    def default_prior(self) -> priors.Prior:
        return priors.Normal()

    def get_config(self) -> dict[str, Any]:
        given = {"posterior": self.family, "prior": self.given_prior}
        return {**super().get_config(), **keras.saving.serialize_keras_object(given)}

    def random_weights(self) -> list[RandomWeight]:
        """The weights that have a posterior; the first is the one that `posterior` shows."""
        raise NotImplementedError

    def add_weights_kl_loss(self) -> None:
        """Puts the KL into `losses`, if any weight is random. Call it last in `build`."""
        if random := [weight for weight in self.random_weights() if weight.is_random]:
            self.add_kl_loss(random[0].loc)

    @property
    def posterior(self) -> tfd.Distribution:
        """The current posterior of the layer's kernel, or of its rank-1 factors, as a TFP distribution."""
        if not self.built:
            raise AttributeError(f"Layer '{self.name}' has no posterior until it is built.")
        return self.random_weights()[0].distribution()

    @property
    def prior(self) -> tfd.Distribution:
        """The prior of the same weight as `posterior`, as a TFP distribution."""
        posterior = self.posterior
        return self.random_weights()[0].prior.distribution(posterior)

    def kl(self) -> tf.Tensor:
        noise = self.kl_noise()
        return tf.add_n([weight.kl(noise) for weight in self.random_weights()])

    def locations(self) -> dict[str, list[keras.Variable | None]]:
        """The variables that stand for the stock layer's weights, by role."""
        raise NotImplementedError

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        roles = {role: found for role, found in self.locations().items() if found[0] is not None}
        taken = {id(variable) for found in roles.values() for variable in found}
        return {**roles, "scale": [v for v in self.trainable_weights if id(v) not in taken]}


def random_weights_of(model: keras.Layer) -> list[RandomWeight]:
    """Each weight in `model` that has been built and is not a point."""
    layers = [layer for layer in layers_of(model, RandomWeightLayer) if layer.built]
    return [weight for layer in layers for weight in layer.random_weights() if weight.is_random]
