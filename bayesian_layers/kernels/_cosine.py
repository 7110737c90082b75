"""The cosine of random features, which is most of a small GP network's training step."""

import math

import tensorflow as tf

from bayesian_layers._compat.private import is_under_xla
from bayesian_layers._compat.replicas import only_cpus
from bayesian_layers._draws.noise import current_draw

_SINE = [(-1) ** power / math.factorial(2 * power + 1) for power in reversed(range(6))]


def cosine(x: tf.Tensor) -> tf.Tensor:
    """cos(x). XLA on a CPU takes cosines one at a time, so training there uses a polynomial."""
    if current_draw() or not (is_under_xla() and only_cpus()):
        return tf.cos(x)
    turns = x / (2 * math.pi)
    angle = 2 * math.pi * (0.25 - tf.abs(turns - tf.stop_gradient(tf.floor(turns + 0.5))))
    return angle * tf.math.polyval(_SINE, tf.square(angle))
