"""Microcanonical Langevin ensembles (Sommer et al. 2025), on the sampler of Robnik et al. (2023)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._inputs.batch import join
from bayesian_layers._progress import progress
from bayesian_layers.inference._density import Density
from bayesian_layers.inference._posterior import in_units_of, members_of, posterior_from, training_data
from bayesian_layers.inference._prior import WeightPrior
from bayesian_layers.inference._svgd import move_particles
from bayesian_layers.model import BayesianModel

LogDensity = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]  # [chains, size] -> values, gradients
_DIVERGENCE = 1e4  # A squared energy error of this many times the wanted one undoes the step.
_FIRST_STEP, _FIRST_MEMORY = 0.1, 20.0


@progress("Sampling")
def mile(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    chains: int = 4,
    start_steps: int = 500,
    warmup: int = 500,
    draws: int = 8,
    thin: int = 100,
    energy_variance: float = 5e-4,
    temperature: float = 1.0,
    prior_scale: float | None = None,
    prior_gain: float | None = None,
    batch_size: int = 2048,
    seed: int = 0,
) -> BayesianModel:
    """Samples a network's posterior with one self-tuning MCMC chain for each member of an ensemble.

    This is the microcanonical Langevin ensemble (Sommer et al., 2025). Every gradient is over all the rows,
    so it suits small and medium data sets.

    ```python
    plain = bl.BayesianModel(bl.models.mlp((8,), 1, hidden_units=(16,)), "gaussian")
    posterior = bl.inference.mile(plain, x, y)
    ```

    The result averages over the draws of all chains. Its `network.diagnostics` holds `step_size`,
    `energy_variance` and `divergences`.

    Args:
        model: a `BayesianModel` of a trained deep ensemble of one architecture; or of one plain network, from
            which `svgd` first trains the members. It is not changed.
        x: training inputs, as arrays; or a finite data set of `(x, y)` batches. They are held in memory.
        y: the targets, unless `x` is a data set.
        chains: the number of members to train, if `model` is not an ensemble.
        start_steps: the number of steps for which they train.
        warmup: the number of steps to discard, during which each chain tunes its step size and its friction.
        draws: the number of samples that each chain keeps.
        thin: the number of steps between those samples.
        energy_variance: the variance of a step's energy error to aim for, for each weight. No step is
            rejected for its error, so a larger value gives longer steps and more bias.
        temperature: 1 samples the posterior, and less a sharper one.
        prior_scale: as in `hmc`.
        prior_gain: as in `hmc`.
        batch_size: the rows in the network at once. It bounds the memory, and does not change the posterior.
        seed: seeds the chains.
    """
    require_count(chains=chains, start_steps=start_steps, warmup=warmup, draws=draws, thin=thin)
    require_count(batch_size=batch_size)
    require_positive(energy_variance=energy_variance)
    model, networks = members_of(model)
    data, prior = training_data(model, x, y), WeightPrior(prior_scale, prior_gain)
    with in_units_of(model, data, prior):
        density = Density(model, data.count(), prior, temperature)
        if len(networks) > 1:
            starts = density.positions_of(networks)
        else:
            starts = move_particles(density, data, density.starts(chains, 0.5, seed), start_steps)
        if starts.shape[1] < 2:
            raise ValueError("Expected a network with two or more trainable weights. Received one with 1.")
        rows = join(list(data.elements(batch_size)))
        sampler = Microcanonical(
            lambda positions: density.total(positions, rows, batch_size), energy_variance
        )
        positions, diagnostics = sampler.sample(starts, warmup, draws, thin, seed)
        return posterior_from(model, density.samples(tf.concat(positions, 0)), diagnostics=diagnostics)


class Chains(NamedTuple):
    """Each is `[chains, size]` or `[chains, 1]`. The direction has length 1."""

    position: tf.Tensor
    direction: tf.Tensor
    log_density: tf.Tensor
    gradient: tf.Tensor
    step_size: tf.Tensor


class Microcanonical:
    """Microcanonical Langevin dynamics: chains move at unit speed, and the gradient and noise steer them."""

    def __init__(self, log_density: LogDensity, energy_variance: float) -> None:
        self._log_density, self._energy_variance = log_density, energy_variance
        self._step = tf.function(self._step_of_all, autograph=False)

    def sample(
        self, starts: tf.Tensor, warmup: int, draws: int, thin: int, seed: int
    ) -> tuple[list[tf.Tensor], dict[str, float]]:
        """The kept positions, and what the steps after warm-up were like."""
        value, gradient = tf.function(self._log_density, autograph=False)(starts)
        if not np.isfinite(value).all():
            raise ValueError("Expected a finite loss at the chains' starts. Check the weights and the data.")
        direction = tf.math.l2_normalize(tf.random.stateless_normal(starts.shape, [seed, -1]), 1)
        chains = Chains(starts, direction, value[:, None], gradient, tf.fill([len(starts), 1], _FIRST_STEP))
        memory = np.full((len(starts), 1), _FIRST_MEMORY, np.float32)  # Of the direction, in steps.
        sums, squares, kept, errors = 0.0, 0.0, [], []
        for step in range(warmup + draws * thin):
            tuning = 0.1 * (1 - 0.9 * step / warmup) * (step < warmup)
            chains, error = self._step(chains, memory, tf.constant(tuning), tf.constant([seed, step]))
            if warmup // 2 <= step < warmup:
                position = np.float64(chains.position)
                sums, squares = sums + position, squares + position**2
            if step == warmup - 1:  # A direction should last for about the posterior's radius.
                count = warmup - warmup // 2
                radius = np.sum(squares / count - (sums / count) ** 2, 1, keepdims=True).clip(0) ** 0.5
                memory = np.maximum(radius / chains.step_size.numpy(), 2, dtype=np.float32)
            if step >= warmup:
                errors.append(error.numpy())
                kept += [chains.position] if len(errors) % thin == 0 else []
        return kept, {
            "step_size": float(np.mean(chains.step_size)),
            "energy_variance": float(np.ma.masked_invalid(errors).mean()) * self._energy_variance,
            "divergences": int(np.isnan(errors).sum()),
        }

    def _step_of_all(
        self, old: Chains, memory: tf.Tensor, tuning: tf.Tensor, seed: tf.Tensor
    ) -> tuple[Chains, tf.Tensor]:
        """A leapfrog step, and its squared energy error over the wanted one: NaN where it was undone."""
        size = old.position.shape[1]
        direction, first_gain = _turn(old.direction, old.gradient, old.step_size / 2)
        position = old.position + old.step_size * direction
        value, gradient = self._log_density(position)
        direction, second_gain = _turn(direction, gradient, old.step_size / 2)
        energy = first_gain + second_gain - (value[:, None] - old.log_density)
        error = tf.square(energy) / (size * self._energy_variance)

        noise = tf.random.stateless_normal(position.shape, seed)
        direction = tf.math.l2_normalize(direction + tf.sqrt(tf.math.expm1(2 / memory) / size) * noise, 1)
        step_size = old.step_size * tf.exp(tuning * tf.maximum(1 - error, -5))
        new = Chains(position, direction, value[:, None], gradient, step_size)
        undone = old._replace(direction=tf.math.l2_normalize(noise, 1), step_size=0.8 * old.step_size)
        is_sound = error < _DIVERGENCE
        chains = tf.nest.map_structure(lambda a, b: tf.where(is_sound, a, b), new, undone)
        return chains, tf.where(is_sound, error, np.nan)


def _turn(direction: tf.Tensor, gradient: tf.Tensor, time: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Solves du/dt = (I - u uᵀ) ∇log p / (size - 1) for a fixed gradient; also the gain in kinetic energy."""
    freedom, length = direction.shape[1] - 1, tf.norm(gradient, axis=1, keepdims=True)
    uphill, angle = tf.math.divide_no_nan(gradient, length), time * length / freedom
    cosine, decay = tf.reduce_sum(direction * uphill, 1, keepdims=True), tf.exp(-angle)
    turned = -tf.math.expm1(-angle) * (1 + decay + cosine * (1 - decay)) * uphill + 2 * decay * direction
    gain = freedom * (angle + tf.math.log1p((1 - cosine) / 2 * tf.math.expm1(-2 * angle)))
    return tf.math.l2_normalize(turned, 1), gain
