"""Improved variational online Newton (Shen et al. 2024)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._compat.private import computed_once, is_under_xla, variable_index
from bayesian_layers._config import register
from bayesian_layers.inference._drawn_step import DrawingOptimizer
from bayesian_layers.inference._mean_field_network import MeanFieldNetwork
from bayesian_layers.inference._posterior import as_bayesian, posterior_from, require_plain, with_own_noise
from bayesian_layers.inference._prior import WeightPrior, is_noise
from bayesian_layers.model import BayesianModel

_SIGNS_OF_BYTE = np.array(list(itertools.product([-1, 1], repeat=8)), np.float32)

# The defaults were chosen together, on validation rows of tables, LeNet and a Wide-ResNet.
_FIRST_RATE, _RATE_STEPS = 0.8, 100
# The most that draws may add to the loss, which is T · weights / (2 N): in the posterior, and in training.
_COST_OF_DRAWS, _COST_IN_TRAINING = 0.05, 0.003
_FIRST_MEMORY = 30
_DAMPING = 0.06  # In h₀. The curvature vanishes once the rows are fitted, and steps must not grow with that.
_PRIOR_SCALE, _PRIOR_GAIN_FOR_NUMBERS = 3.0, 2.0


@register
class IVON(DrawingOptimizer):
    """An optimizer that learns a Normal posterior for each weight of an ordinary network as it trains.

    Use it in place of Adam, and then call `posterior`. It is improved variational online Newton (Shen et al.,
    2024).

    ```python
    optimizer = bl.inference.IVON(num_examples=len(x))
    model = bl.BayesianModel(bl.models.mlp((8,), 3), "categorical")
    model.compile(optimizer)
    model.fit(x, y, epochs=20)
    posterior = optimizer.posterior(model)
    ```

    The loss must be the mean NLL. Each weight has a posterior N(m, σ²). With g the gradient at m + ε, and δ
    the prior's precision divided by N:

        σ² = T / (N (h + δ)),    ε² = σ², with a random sign,    d = (1 - β₂) ((g - ḡ) / ε - h)
        h ← h + d + d² / (2 (h + δ)),    ḡ ← β₁ ḡ + (1 - β₁) g
        m ← m - rate · clip((h₀ + δ) (ḡ / (1 - β₁ᵗ) + δ m) / (h + δ + 0.06 h₀))

    The paper draws ε from the Normal, and estimates the curvature h from g alone. Random signs cost far less,
    and both they and subtracting ḡ make the estimate less noisy. The network holds m + ε only within a
    training step, so validation, checkpoints and early stopping all see m.

    Args:
        learning_rate: a number or a schedule, of a size that would suit SGD. By default it is
            0.8 / (1 + t / 100) at step t.
        num_examples: N, the number of training rows.
        temperature: T. 1 gives the variational posterior, and less a narrower one. By default it is
            0.1 N / (the number of weights), and at most 1, so that the noise cannot drown a large network.
            Training uses 0.006 in place of 0.1 there, since wider draws make the means worse.
        prior_scale: the standard deviation of the Normal prior on every weight; by default 3. It takes the
            place of weight decay.
        prior_gain: in place of `prior_scale`, the prior of `SGLD`, which scales with each kernel's fan-in. A
            gain of 2 is the default where a Gaussian likelihood's noise is learned.
        initial_curvature: h₀. A larger one starts with less noise.
        beta_1: β₁, the momentum of the gradient.
        beta_2: β₂, the momentum of the curvature. By default it is 1 - 1 / (30 + t / 2), so that the average
            lengthens with the run. Under a `temperature` that you give, N takes the place of 30, and the
            noise grows slowly.
        clip_radius: no mean moves by more than this times the learning rate in one step.
        seed: seeds ε, which is the same on all replicas.
    """

    def __init__(
        self,
        learning_rate: Any = None,
        *,
        num_examples: int,
        temperature: float | None = None,
        prior_scale: float | None = None,
        prior_gain: float | None = None,
        initial_curvature: float = 0.5,
        beta_1: float = 0.9,
        beta_2: float | None = None,
        clip_radius: float = 0.03,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=_FIRST_RATE if learning_rate is None else learning_rate, **kwargs)
        require_count(num_examples=num_examples)
        require_positive(
            temperature=temperature, initial_curvature=initial_curvature, clip_radius=clip_radius
        )
        if not (0 <= beta_1 < 1 and 0 <= (beta_2 or 0) <= 1):
            raise ValueError(f"Expected 0 <= beta_1 < 1 and 0 <= beta_2 <= 1. Received: {beta_1=}, {beta_2=}")
        self._prior, self._rate_falls = WeightPrior(prior_scale, prior_gain), learning_rate is None
        self.num_examples, self.temperature, self.prior_scale = int(num_examples), temperature, prior_scale
        self.initial_curvature, self.beta_1, self.beta_2 = initial_curvature, beta_1, beta_2
        self.prior_gain, self.clip_radius, self.seed = prior_gain, clip_radius, seed
        self.has_own_prior = self._prior.is_in_users_units

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        prior, weights = self._prior, sum(math.prod(variable.shape) for variable in variables)
        if prior == WeightPrior():
            has_noise = any(map(is_noise, variables))
            prior = WeightPrior(gain=_PRIOR_GAIN_FOR_NUMBERS) if has_noise else WeightPrior(_PRIOR_SCALE)

        def deviation(cost: float) -> float:
            """At a precision of 1."""
            temperature = self.temperature or min(2 * cost * self.num_examples / max(weights, 1), 1.0)
            return (temperature / self.num_examples) ** 0.5

        self._unit_deviation, self._training_deviation = map(deviation, (_COST_OF_DRAWS, _COST_IN_TRAINING))
        self._decays = tuple(one / self.num_examples for one in prior.precisions(variables))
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

        # A gradient at the means says nothing of the curvature. One offset is 0 only if all are.
        has_draw = tf.reduce_any(tf.reshape(offset, [-1])[:1] != 0)
        forgetting, surprise = self._forgetting(step) * tf.cast(has_draw, step.dtype), gradient - momentum
        # The update of h, as a factor on h + δ that is plainly positive: 1 + r + r² / 2, r = d / (h + δ).
        root = (tf.math.divide_no_nan(surprise, offset) + decay) / precision * forgetting + (1 - forgetting)
        precision *= tf.square(root) * 0.5 + 0.5
        momentum += surprise * (1 - self.beta_1)

        rate, start = tf.cast(learning_rate, step.dtype), self.initial_curvature + decay
        if self._rate_falls:
            rate /= 1 + step / _RATE_STEPS
        slope, bound = (
            momentum / (1 - self.beta_1**step) + decay * (variable - offset),
            self.clip_radius / start,
        )
        newton = slope / (precision + _DAMPING * self.initial_curvature)

        self.assign(self._precisions[index], precision)
        self.assign(self._momenta[index], momentum)
        self.assign_sub(variable, tf.clip_by_value(newton, -bound, bound) * (rate * start))

    def _forgetting(self, step: tf.Tensor) -> Any:
        """1 - β₂."""
        if self.beta_2 is not None:
            return 1 - self.beta_2
        return 1 / ((self.num_examples if self.temperature else _FIRST_MEMORY) + step / 2)

    def put_draw(self, variable: keras.Variable) -> None:
        index = variable_index(self, variable)
        offset = self._signs(index, variable) * tf.math.rsqrt(self._precisions[index])
        self.assign_add(variable, offset - self._offsets[index])
        self.assign(self._offsets[index], offset)

    def put_mean(self, variable: keras.Variable) -> None:
        offset = self._offsets[variable_index(self, variable)]
        self.assign_sub(variable, tf.convert_to_tensor(offset))
        self.assign(offset, tf.zeros(offset.shape, offset.dtype))
        if constraint := getattr(variable, "constraint", None):
            self.assign(variable, constraint(variable))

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
        table = tf.constant(_SIGNS_OF_BYTE * self._training_deviation, variable.dtype)
        table *= tf.cast(step > 0, variable.dtype)  # Under any trainer, the first step is at the means.
        signs = tf.gather(table, tf.cast(tf.bitcast(words, tf.uint8), tf.int32))
        signs = computed_once(signs) if is_under_xla() else signs
        return tf.reshape(tf.reshape(signs, [-1])[:size], variable.shape)

    def posterior(self, model: keras.Model, *, likelihood: Any = None) -> BayesianModel:
        """Returns a new `BayesianModel` that averages over draws of the weights.

        Args:
            model: what this optimizer has trained. It is not changed.
            likelihood: for a `model` that is not a `BayesianModel`; by default, that of its compiled loss.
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
            scale.assign(self._unit_deviation / np.sqrt(self._precisions[j].numpy()))
        return posterior

    def get_config(self) -> dict[str, Any]:
        names = ["num_examples", "temperature", "prior_scale", "prior_gain", "initial_curvature"]
        names += ["beta_1", "beta_2", "clip_radius", "seed"]
        config = super().get_config() | {name: getattr(self, name) for name in names}
        defaults = [name for name in names if config[name] is None] + ["learning_rate"] * self._rate_falls
        return {name: value for name, value in config.items() if name not in defaults}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Files of 0.2 hold None for both priors. Such a run goes on under the scale of 1 that it had."""
        if config.get("prior_scale", 1) is None and config.get("prior_gain") is None:
            config = config | {"prior_scale": 1.0}
        return super().from_config(config, custom_objects)
