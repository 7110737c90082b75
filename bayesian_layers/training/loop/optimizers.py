"""A plan's optimiser, schedule and L2 penalty. Weights are picked by their role."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of, variable_key
from bayesian_layers._compat.replicas import only_cpus
from bayesian_layers.layers.random_weights import random_weights_of
from bayesian_layers.priors import Tied
from bayesian_layers.training.plan import Plan

_DECAY = 0.2
_MOST_DECAY_IN_A_STEP = 0.5  # A strong decay at a high rate would otherwise overshoot zero.
_FEWEST_TO_FUSE = 5_000_000


def weights_by_role(model: keras.Layer) -> dict[str, list[keras.Variable]]:
    """Trainable weights under `kernel`, `bias`, `normalization`, `factor` and `scale`.

    Each member's own bias is also under `member_bias`. A weight with none of these roles is left out.
    """
    roles: dict[str, list[keras.Variable]] = collections.defaultdict(list)
    for layer in layers_of(model, keras.Layer):
        if hasattr(layer, "weights_by_role"):
            own = layer.weights_by_role()
        elif isinstance(layer, keras.layers.BatchNormalization | keras.layers.LayerNormalization):
            own = {"normalization": layer.trainable_weights}
        else:
            own = {role: [getattr(layer, role, None)] for role in ("kernel", "bias")}
        if "factor" in own:
            own = own | {"member_bias": own.get("bias", [])}
        for role, weights in own.items():
            roles[role] += [w for w in weights if isinstance(w, keras.Variable) and w.trainable]
    return roles


def make_optimizer(model: keras.Layer, plan: Plan) -> keras.Optimizer:
    roles = weights_by_role(model)
    # Every builder gives the last layer this name.
    heads = [w for layer in layers_of(model, keras.Layer) if layer.name == "head" for w in layer.weights]
    rates = [(roles["factor"] + roles["member_bias"], plan.fast_rate), (heads, plan.head_rate)]
    shared = {"learning_rate": Schedule(plan), "global_clipnorm": plan.clip_norm}
    if plan.momentum is not None:
        return SGD(rates, momentum=plan.momentum, nesterov=True, **shared)
    if plan.averaged:
        shared |= {"use_ema": True, "ema_momentum": max(1 - 1 / (plan.averaged * plan.steps), 0.0)}
    decay = np.minimum(plan.weight_decay, _MOST_DECAY_IN_A_STEP / plan.learning_rate, dtype=np.float32)
    optimizer = AdamW(rates, weight_decay=decay, beta_2=plan.beta_2, **shared)
    # Decay would pull factors towards 0 and raw scales towards a standard deviation of 0.7.
    # A mean that its prior already shrinks would get a second prior.
    shrunk = {id(weight.loc) for weight in random_weights_of(model) if not isinstance(weight.prior, Tied)}
    kernels = {id(weight) for weight in roles["kernel"]} - shrunk
    optimizer.exclude_from_weight_decay([w for w in model.trainable_weights if id(w) not in kernels])
    return optimizer


def l2_penalties(model: keras.Layer, plan: Plan) -> list[Callable[[Any], tf.Tensor]]:
    """`plan.l2 * sum(w ** 2)` as a penalty for `BayesianModel.compile`; none if the plan has no L2."""
    roles = weights_by_role(model)
    weights = [weight for role in plan.l2_roles for weight in roles[role]]

    def l2(step: Any) -> tf.Tensor:
        return plan.l2 * tf.add_n([tf.reduce_sum(tf.square(weight.value)) for weight in weights])

    return [l2] if plan.l2 and weights else []


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up, then a fifth of the rate at each milestone or, without any, a cosine to zero."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __call__(self, step: Any) -> tf.Tensor:
        plan, step = self._plan, tf.cast(step, tf.float32)
        if plan.milestones:
            edges = [float(round(share * plan.steps)) for share in plan.milestones]
            decay = _DECAY ** tf.reduce_sum(tf.cast(step >= edges, tf.float32))
        else:
            decay = keras.optimizers.schedules.CosineDecay(1.0, plan.steps)(step)
        return plan.learning_rate * decay * tf.minimum((step + 1) / max(plan.warmup * plan.steps, 1), 1)


class _OwnRates(keras.Optimizer):
    """Multiplies the learning rate of each group of `(weights, multiplier)`.

    On one CPU, XLA fuses a large network's update, which would otherwise be a third of a BERT step.
    """

    def __init__(self, groups: Iterable[tuple[Iterable[keras.Variable], float]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        found: dict[Any, float] = collections.defaultdict(lambda: 1.0)
        for weights, multiplier in groups:
            for weight in weights:
                found[variable_key(self, weight)] *= multiplier
        self._multiplier = found.get

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        def apply(gradients: Any) -> None:
            super(_OwnRates, self).apply(gradients, trainable_variables)

        is_large = sum(math.prod(weight.shape) for weight in trainable_variables or ()) > _FEWEST_TO_FUSE
        if is_large and self.built and only_cpus() and not tf.distribute.has_strategy():
            grads = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in grads]
            tf.function(apply, jit_compile=True, autograph=False)(grads)
        else:
            apply(grads)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        multiplier = self._multiplier(variable_key(self, variable), 1.0)
        super().update_step(gradient, variable, learning_rate * multiplier)


class SGD(_OwnRates, keras.optimizers.SGD):
    pass


class AdamW(_OwnRates, keras.optimizers.AdamW):
    pass
