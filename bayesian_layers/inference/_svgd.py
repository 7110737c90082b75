"""Stein variational gradient descent (Liu and Wang 2016)."""

import math
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._inputs.batch import rows_in
from bayesian_layers._inputs.sources import Data
from bayesian_layers._progress import progress
from bayesian_layers.inference._density import Density
from bayesian_layers.inference._posterior import in_units_of, posterior_from, training_data
from bayesian_layers.inference._prior import WeightPrior
from bayesian_layers.model import BayesianModel


@progress("Sampling")
def svgd(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    particles: int = 16,
    steps: int = 2000,
    learning_rate: float = 0.03,
    prior_scale: float | None = None,
    prior_gain: float | None = None,
    jitter: float = 0.5,
    batch_size: int = 64,
    seed: int = 0,
) -> BayesianModel:
    """Trains copies of a network that repel each other, so that together they approximate its posterior.

    This is Stein variational gradient descent (Liu and Wang, 2016), and the copies are its particles. With
    far more weights than particles the repulsion is weak, and each particle ends near a mode. A learned
    Gaussian noise is then that of the training residuals, which `refit_noise` corrects.

    Args:
        model: a plain `BayesianModel`, trained or not. It is not changed.
        x: training inputs, as arrays; or a finite data set of `(x, y)` batches, which keeps its own batches
            and order.
        y: the targets, unless `x` is a data set.
        particles: the number of copies.
        steps: the number of training steps.
        learning_rate: Adam's, in units of each weight's prior scale at a gain of 1. It falls along a cosine.
        prior_scale: as in `hmc`.
        prior_gain: as in `hmc`.
        jitter: how far apart the particles start, as in `hmc`.
        batch_size: the rows in each step.
        seed: fixes the start. `keras.utils.set_random_seed` fixes the order of the rows, as in `fit`.
    """
    require_count(particles=particles, steps=steps, batch_size=batch_size)
    require_positive(learning_rate=learning_rate, jitter=jitter)
    data, prior = training_data(model, x, y), WeightPrior(prior_scale, prior_gain)
    with in_units_of(model, data, prior):
        density = Density(model, data.count(), prior)
        starts = density.starts(particles, jitter, seed)
        ends = move_particles(density, data, starts, steps, learning_rate, batch_size)
        return posterior_from(model, density.samples(ends))


def move_particles(
    density: Density,
    data: Data,
    starts: tf.Tensor,
    steps: int,
    learning_rate: float = 0.03,
    batch_size: int = 64,
) -> tf.Tensor:
    """Where Adam takes `starts`, `[particles, size]`, along the Stein direction."""
    positions = keras.Variable(starts)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, steps))
    optimizer.build([positions])

    @tf.function(reduce_retracing=True, autograph=False)
    def step(batch: Any) -> None:
        here = tf.convert_to_tensor(positions)
        scores = density.share(here, batch)[1] * density.rows / tf.cast(rows_in(batch), tf.float32)
        optimizer.apply([-stein_direction(here, scores)])

    for batch in data.dataset(batch_size, shuffle=True).repeat().take(steps):
        step(batch)
    return tf.convert_to_tensor(positions)


def stein_direction(positions: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """φ(θᵢ) = meanⱼ [k(θⱼ, θᵢ) ∇log p(θⱼ) + ∇ⱼ k(θⱼ, θᵢ)], for `[particles, size]` and their ∇log p.

    k = exp(-‖θⱼ - θᵢ‖² / h), with h the median squared distance over log(particles + 1).
    """
    count = positions.shape[0]
    centred = positions - tf.reduce_mean(positions, 0)
    products = tf.matmul(centred, centred, transpose_b=True)
    norms = tf.linalg.diag_part(products)
    squares = tf.maximum(norms[:, None] + norms - 2 * products, 0)
    median = tf.sort(tf.reshape(squares, [-1]))[(count * count + count - 1) // 2]  # Of distinct pairs.
    width = tf.maximum(median, 1e-12) / math.log(count + 1)
    kernel = tf.exp(-squares / width)
    repulsion = 2 / width * (tf.reduce_sum(kernel, 1, keepdims=True) * centred - kernel @ centred)
    return (kernel @ scores + repulsion) / count
