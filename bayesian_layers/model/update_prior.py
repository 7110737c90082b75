"""The prior of an update, which stands in for the earlier rows, and an optimizer of the same scale."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._compat.private import layers_of, variable_key
from bayesian_layers.layers.random_weights import RandomWeightLayer, random_weights_of
from bayesian_layers.posteriors.base import read

_SPREAD = 60  # Of a weight about its present value, in steps of the largest size.
_LEAST_BIAS = 0.3  # A bias may be near zero, and still have to move.
RATE = 0.01  # The largest step, as a share of the tensor's size.
_LOG_SCALE = 3.0  # The size that the logarithm of a posterior's deviation counts as having.
_WARM_UP = 0.3  # So the earliest epochs have small steps, which is all that a pretrained network bears.

Term = tuple[Callable[[], tf.Tensor], list[keras.Variable]]  # A cost, and the variables that it holds.


def _size(variable: keras.Variable) -> float:
    least = _LEAST_BIAS if sum(size > 1 for size in variable.shape) < 2 else 1e-3
    return max(float(np.sqrt(np.mean(np.square(read(variable), dtype=np.float64)))), least)


def _posterior_terms(layer: keras.Layer) -> Iterator[Term]:
    """The KL from each of the layer's posteriors, where that has a closed form (Nguyen et al., 2018)."""
    parts: list[tuple[Callable[[], tfd.Distribution], list[keras.Variable]]] = []
    if isinstance(layer, RandomWeightLayer):
        parts = [(one.distribution, one.variables) for one in layer.random_weights() if one.is_random]
    elif hasattr(layer, "posterior_variables"):
        parts = [(lambda: layer.posterior, layer.posterior_variables())]
    for distribution, variables in parts if getattr(layer, "kl_weight", 0) else ():
        try:
            tfd.kl_divergence(before := distribution(), before)
        except NotImplementedError:
            continue

        def cost(now: Any = distribution, before: tfd.Distribution = before) -> tf.Tensor:
            return layer.kl_weight * tf.reduce_sum(tfd.kl_divergence(now(), before))

        yield cost, variables
    if hasattr(layer, "posterior_as_prior"):
        yield from layer.posterior_as_prior()


def _anchor(variable: keras.Variable, rate: float) -> Term:
    """A Normal prior about the variable's present value (Li et al., 2018)."""
    before, spread = read(variable), _SPREAD * rate * _size(variable)
    return lambda: tf.nn.l2_loss((read(variable) - before) / spread), [variable]


def cost_of_moving(network: keras.Layer, rate: float) -> Callable[[], tf.Tensor]:
    """Minus the log prior that the present weights make. Members' costs are averaged, as their NLLs are."""
    members: dict[Any, Any]
    layers, members = layers_of(network, keras.Layer), {}
    for layer in layers:
        size = getattr(layer, "ensemble_size", 1)
        members |= {id(v): size for v in layer.weights if size > 1 and len(v.shape) and v.shape[0] == size}
    terms = [term for layer in layers if layer.trainable for term in _posterior_terms(layer)]
    held = {id(variable) for _, variables in terms for variable in variables}
    terms += [_anchor(variable, rate) for variable in network.trainable_weights if id(variable) not in held]
    return lambda: tf.add_n([tf.zeros([]), *(cost() / members.get(id(own[0]), 1) for cost, own in terms)])


class RelativeAdam(keras.optimizers.Adam):
    """Adam, with each tensor's steps in proportion to its size. They rise, and then fall to nothing."""

    def __init__(self, model: keras.Model, steps: int, rate: float) -> None:
        rising = max(round(_WARM_UP * steps), 1)
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, max(steps - rising, 1), warmup_target=rate, warmup_steps=rising
        )
        super().__init__(schedule, beta_2=0.99)
        owners = [*random_weights_of(model), *layers_of(model, keras.Layer)]
        scales = {id(getattr(owner, "raw_scale", None)) for owner in owners}
        self._size_of = {
            variable_key(self, v): _LOG_SCALE if id(v) in scales else _size(v)
            for v in model.trainable_weights
        }.get

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        super().update_step(gradient, variable, learning_rate * self._size_of(variable_key(self, variable)))
