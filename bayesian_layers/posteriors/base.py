"""The random weight: one tensor's variational parameters, its distribution, a draw and its KL."""

import copy
import dataclasses
import math
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._config import Configurable, resolve
from bayesian_layers._draws.noise import Noise
from bayesian_layers._registry import POSTERIORS
from bayesian_layers.priors import Prior


def get(identifier: Any) -> "RandomWeight":
    """A family from its name, its config or itself."""
    return resolve(identifier, RandomWeight, POSTERIORS, "posterior")


def read(variable: keras.Variable) -> tf.Tensor:
    """A variable's present value in float32, in which all sampling and every KL is done."""
    return tf.cast(keras.ops.convert_to_tensor(variable), tf.float32)


@dataclasses.dataclass(eq=False)
class RandomWeight(Configurable):
    """The base class of variational families: a distribution over one weight tensor.

    ```python
    layer = bl.DenseReparameterization(16, posterior=bl.posteriors.LowRank(rank=2))
    ```

    The object that you pass holds only settings, so layers can share it. Each layer calls `bind` for a copy
    that owns variables. A new family adds its variables in `build`, and implements `distribution` and
    `sample`.
    """

    has_moments = True  # Whether `distribution` knows its mean and standard deviation.
    frozen = False  # True in a copy that serves as a prior.

    def bind(
        self,
        layer: keras.Layer,
        name: str,
        shape: tuple[int, ...],
        *,
        prior: Prior,
        spread: float,
        **location_options: Any,
    ) -> Self:
        """Creates the variables of the weight `name` in `layer`.

        Args:
            spread: the initial standard deviation that suits this weight, for families that are given none.
            **location_options: the `initializer`, `regularizer` and `constraint` of the location.
        """
        weight = copy.copy(self)
        weight.name, weight.shape, weight.prior = name, shape, copy.copy(prior)
        weight.spread = spread
        weight.loc = layer.add_weight(name=name, shape=shape, autocast=False, **location_options)
        weight.variables = [weight.loc]
        weight.build(layer, spread)
        if weight.is_random:
            weight.prior.build(layer, weight)
        return weight

    def add_variable(
        self,
        layer: keras.Layer,
        role: str,
        shape: tuple[int, ...],
        *,
        value: float = 0.0,
        jitter: float = 0.0,
    ) -> keras.Variable:
        """Adds one of the family's variables. It starts at `value`, plus Normal noise of scale `jitter`.

        With no jitter anywhere, a family must start as independent entries about `loc`.
        """
        initializers = keras.initializers
        random = jitter and not self.frozen
        variable = layer.add_weight(
            name=f"{self.name}_{role}",
            shape=shape,
            initializer=initializers.RandomNormal(value, jitter) if random else initializers.Constant(value),
            trainable=not self.frozen,
            autocast=False,
        )
        self.variables.append(variable)
        return variable

    def __post_init__(self) -> None:
        self.name: str
        self.shape: tuple[int, ...]
        self.prior: Prior
        self.spread: float
        self.loc: keras.Variable
        self.variables: list[keras.Variable]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_random(self) -> bool:
        return True

    def build(self, layer: keras.Layer, spread: float) -> None:
        """Adds the family's variables other than `loc`, with `add_variable`."""

    def assign(self, loc: Any, scale: Any, where: np.ndarray) -> None:
        """Sets the location, and the scale if the family has one, of the entries marked in `where`."""
        self.loc.assign(np.where(where, loc, self.loc.numpy()))

    def distribution(self) -> tfd.Distribution:
        """Returns the current posterior as a TFP distribution. A sample of it has the weight's shape."""
        raise NotImplementedError

    def sample(self, noise: Noise) -> tf.Tensor:
        """One float32 draw, differentiable in the variables."""
        raise NotImplementedError

    def kl(self, noise: Noise) -> tf.Tensor:
        """Returns KL(posterior ‖ prior) of the whole tensor: exact if TFP has a formula, else from one draw.

        Args:
            noise: the layer's source of random numbers, for that draw.
        """
        posterior = self.distribution()
        prior = self.prior.distribution(posterior)
        if prior.event_shape == posterior.event_shape:
            try:
                return tf.reduce_sum(tfd.kl_divergence(posterior, prior))
            except NotImplementedError:
                pass
        value = self.sample(noise)
        return tf.reduce_sum(posterior.log_prob(value)) - tf.reduce_sum(prior.log_prob(value))


@POSTERIORS.register("point")
class Point(RandomWeight):
    """An ordinary weight, with no noise and no KL. Its name is `"point"`."""

    @property
    def is_random(self) -> bool:
        return False

    def distribution(self) -> tfd.Distribution:
        return tfd.Deterministic(read(self.loc))

    def sample(self, noise: Noise) -> tf.Tensor:
        return read(self.loc)

    def kl(self, noise: Noise) -> tf.Tensor:
        return tf.zeros([])
