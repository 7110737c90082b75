"""Improved variational online Newton (Shen et al. 2024)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._compat.private import computed_once, is_under_xla, variable_index
from bayesian_layers._config import register
from bayesian_layers.inference._mean_field_network import MeanFieldNetwork
from bayesian_layers.inference._posterior import as_bayesian, posterior_from, require_plain, with_own_noise
from bayesian_layers.inference._prior import WeightPrior
from bayesian_layers.model import BayesianModel

_SIGNS_OF_BYTE = np.array(list(itertools.product([-1, 1], repeat=8)), np.float32)


@register
class IVON(keras.optimizers.Optimizer):
    """An optimizer that learns a Normal posterior for each weight of an ordinary network as it trains.

    Use it in place of Adam, and then call `posterior`. It is improved variational online Newton (Shen et al.,
    2024).

    ```python
    optimizer = bl.inference.IVON(0.2, num_examples=len(x))
    model = bl.BayesianModel(bl.models.mlp((8,), 3), "categorical")
    model.compile(optimizer)
    model.fit(x, y, epochs=20)
    posterior = optimizer.posterior(model)
    ```

    The loss must be the mean NLL. Each weight has a posterior N(m, σ²). With g the gradient at m + ε, and δ
    the prior's precision divided by N:

        σ² = T / (N (h + δ)),    ε² = σ², with a random sign,    d = (1 - β₂) (g / ε - h)
        h ← h + d + d² / (2 (h + δ)),    ḡ ← β₁ ḡ + (1 - β₁) g
        m ← m - rate · clip((h₀ + δ) (ḡ / (1 - β₁ᵗ) + δ m) / (h + δ))

    The paper draws ε from the Normal. Random signs cost far less, and g / ε then estimates the curvature h
    with less noise. The network holds m + ε during `fit`, and m afterwards.

    Args:
        learning_rate: a number or a schedule, of a size that would suit SGD. A schedule that falls to 0 works
            best.
        num_examples: N, the number of training rows.
        temperature: T. Below 1 the posterior is narrower.
        prior_scale: the standard deviation of the Normal prior on every weight; by default 1. It takes the
            place of weight decay.
        prior_gain: in place of `prior_scale`, the prior of `SGLD`, which scales with each kernel's fan-in.
        initial_curvature: h₀. A larger one starts with less noise.
        beta_1: β₁, the momentum of the gradient.
        beta_2: β₂, the momentum of the curvature. By default it is 1 - 1 / (N + t) at step t, so that the
            average lengthens with the data and with the run.
        clip_radius: no mean moves by more than this times the learning rate in one step.
        seed: seeds ε, which is the same on all replicas.
    """

    def __init__(
        self,
        learning_rate: Any = 0.2,
        *,
        num_examples: int,
        temperature: float = 1.0,
        prior_scale: float | None = None,
        prior_gain: float | None = None,
        initial_curvature: float = 0.5,
        beta_1: float = 0.9,
        beta_2: float | None = None,
        clip_radius: float = 0.05,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        require_count(num_examples=num_examples)
        require_positive(
            temperature=temperature, initial_curvature=initial_curvature, clip_radius=clip_radius
        )
        is_default = prior_scale is None and prior_gain is None
        self._prior = WeightPrior(1.0 if is_default else prior_scale, prior_gain)
        if not (0 <= beta_1 < 1 and 0 <= (beta_2 or 0) <= 1):
            raise ValueError(f"Expected 0 <= beta_1 < 1 and 0 <= beta_2 <= 1. Received: {beta_1=}, {beta_2=}")
        self.num_examples, self.temperature, self.prior_scale = int(num_examples), temperature, prior_scale
        self.initial_curvature, self.beta_1, self.beta_2 = initial_curvature, beta_1, beta_2
        self.prior_gain, self.clip_radius, self.seed = prior_gain, clip_radius, seed

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._decays = tuple(one / self.num_examples for one in self._prior.precisions(variables))
        self._momenta = [self.add_variable_from_reference(v, "momentum") for v in variables]
        self._offsets = [self.add_variable_from_reference(v, "offset") for v in variables]
        self._precisions = [  # h + δ
            self.add_variable_from_reference(v, "precision", keras.initializers.Constant(start))
            for v, start in zip(variables, (self.initial_curvature + d for d in self._decays), strict=True)
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: tf.Tensor) -> None:
        index, step = variable_index(self, variable), tf.cast(self.iterations, variable.dtype) + 1
        gradient, decay = tf.convert_to_tensor(gradient), self._decays[index]
        momentum, offset, precision = (
            tf.convert_to_tensor(slots[index]) for slots in (self._momenta, self._offsets, self._precisions)
        )
        mean = variable - offset

        forgetting = 1 / (self.num_examples + step) if self.beta_2 is None else 1 - self.beta_2
        # The update of h, as a factor on h + δ that is plainly positive: 1 + r + r² / 2, r = d / (h + δ).
        root = (tf.math.divide_no_nan(gradient, offset) + decay) / precision * forgetting + (1 - forgetting)
        precision *= tf.square(root) * 0.5 + 0.5
        momentum += (gradient - momentum) * (1 - self.beta_1)

        slope, start = momentum / (1 - self.beta_1**step) + decay * mean, self.initial_curvature + decay
        bound = self.clip_radius / start
        mean -= tf.clip_by_value(slope / precision, -bound, bound) * (
            tf.cast(learning_rate, mean.dtype) * start
        )
        offset = self._signs(index, variable) * tf.math.rsqrt(precision)

        self.assign(self._precisions[index], precision)
        self.assign(self._momenta[index], momentum)
        self.assign(self._offsets[index], offset)
        self.assign(variable, mean + offset)

    def _signs(self, index: int, variable: Any) -> tf.Tensor:
        """±sqrt(T / N) for each weight, from raw Philox bits, which are the same with and without XLA."""
        size, step = math.prod(variable.shape), tf.cast(self.iterations, tf.int64)
        words = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[-(-size // 32)],
            key=tf.constant([((self.seed << 20) + index) % 2**64], tf.uint64),
            counter=tf.bitcast(tf.stack([tf.zeros_like(step), step]), tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.int32,
        )
        table = tf.constant(_SIGNS_OF_BYTE * (self.temperature / self.num_examples) ** 0.5, variable.dtype)
        signs = tf.gather(table, tf.cast(tf.bitcast(words, tf.uint8), tf.int32))
        signs = computed_once(signs) if is_under_xla() else signs
        return tf.reshape(tf.reshape(signs, [-1])[:size], variable.shape)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """Puts the means into the network. `fit` calls this when it ends."""
        for variable in var_list if self.built else ():
            offset = self._offsets[variable_index(self, variable)]
            variable.assign(variable - offset)
            offset.assign(tf.zeros_like(offset))
        super().finalize_variable_values(var_list)

    def posterior(self, model: keras.Model, *, likelihood: Any = None) -> BayesianModel:
        """Returns a new `BayesianModel` that averages over draws of the weights.

        Args:
            model: what this optimizer has trained. It is not changed.
            likelihood: needed if `model` is not a `BayesianModel`.
        """
        source = as_bayesian(model, likelihood)
        require_plain(source.network)
        weights = with_own_noise(source)[0].weights
        try:
            indices = {i: variable_index(self, w) for i, w in enumerate(weights) if w.trainable}
        except KeyError:
            indices = {}
        if not indices or not self.iterations.numpy():
            raise ValueError("Expected a model that this optimizer has trained. Compile with it, and `fit`.")
        means = {id(weights[i]): np.asarray(weights[i] - self._offsets[j])[None] for i, j in indices.items()}
        posterior = posterior_from(source, means, MeanFieldNetwork, places=list(indices))
        for scale, j in zip(posterior.network.scales, indices.values(), strict=True):
            scale.assign(np.sqrt(self.temperature / self.num_examples / self._precisions[j].numpy()))
        return posterior

    def get_config(self) -> dict[str, Any]:
        names = ["num_examples", "temperature", "prior_scale", "prior_gain", "initial_curvature"]
        names += ["beta_1", "beta_2", "clip_radius", "seed"]
        return super().get_config() | {name: getattr(self, name) for name in names}
