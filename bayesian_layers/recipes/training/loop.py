"""Compiles a model and calls `fit` with the plan's optimiser, batches and callbacks."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers import shift
from bayesian_layers._compat.private import layers_of
from bayesian_layers.callbacks import KLAnnealing
from bayesian_layers.inference._posterior import learned_noise
from bayesian_layers.layers.base import VariationalLayer, set_num_examples
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.splits import ArraySplit
from bayesian_layers.recipes.training import batches, rounds
from bayesian_layers.recipes.training.finishing import fit_held_out_noise, posterior_rows
from bayesian_layers.recipes.training.folds import MemberRows
from bayesian_layers.recipes.training.input_noise import with_noise
from bayesian_layers.recipes.training.optimizers import l2_penalties, make_optimizer
from bayesian_layers.recipes.training.setup import TrainingSetup, ordered_batches
from bayesian_layers.recipes.training.stopping import KeepBest

_MOST_STEPS_PER_EXECUTION = 200
_FEWEST_STEPS_FOR_XLA = 1000  # On a CPU, compiling takes as long as this many steps of a small network.


def fit(
    setup: TrainingSetup,
    model: BayesianModel,
    stage: str,
    optimizer: keras.Optimizer | None,
    callbacks: Sequence[keras.callbacks.Callback],
    penalties: Sequence[Any],
    validator: keras.callbacks.Callback | None = None,
) -> None:
    """Trains `model` by `setup.plan`, with `stage` naming its checkpoint and its logs."""
    plan, problem = setup.plan, setup.problem
    on_tpu = setup.settings.strategy == "tpu"
    # The noise is refitted after training, so the best epoch is chosen by squared error and not by NLL.
    refits_noise = plan.keep_best and not validator and learned_noise(model) is not None
    penalties = [*penalties, *l2_penalties(model, plan)]
    if setup.settings.augmix:
        penalties.append(shift.JensenShannonConsistency())
    is_small = setup.settings.architecture == "mlp" and setup.settings.strategy == "default"
    pays_to_compile = is_small and plan.steps >= _FEWEST_STEPS_FOR_XLA if plan.xla is None else plan.xla
    # Batch callbacks run once per execution, so a callback that samples every `thin` steps needs short ones.
    most_steps = min([_MOST_STEPS_PER_EXECUTION, *(getattr(c, "thin", 0) // 4 or 1 for c in callbacks)])
    if in_rounds := pays_to_compile and not problem.has_strings:
        most_steps = min(most_steps, rounds.MOST_ROWS // plan.batch_size or 1)
    steps = steps_per_execution(plan.steps_per_epoch, most_steps) if on_tpu or pays_to_compile else 1
    set_num_examples(model, problem.train.rows)
    for layer in layers_of(model, VariationalLayer):
        layer.kl_weight *= setup.settings.kl_weight
    model.compile(
        optimizer or make_optimizer(model, plan),
        penalties=penalties,
        split_batch=setup.settings.split_batch,
        metrics=[keras.metrics.MeanSquaredError("mse")] if refits_noise else None,
        jit_compile=False if problem.has_strings or in_rounds else "auto",
        steps_per_execution=steps,
    )

    callbacks = list(callbacks)
    if plan.kl_annealing:
        callbacks.append(KLAnnealing(steps=math.ceil(plan.kl_annealing * plan.steps)))
    if validator:
        callbacks.insert(0, validator)
    elif plan.keep_best:
        callbacks.insert(0, _keeper(setup, by_squared_error=refits_noise))
    watchers, first_epoch = setup.watch(stage, callbacks)
    if in_rounds:
        watchers.append(rounds.TrainInRounds())

    stream = _stream(setup, first_epoch, steps if in_rounds else None)
    if plan.input_noise:
        first = first_epoch * plan.steps_per_epoch // (steps if in_rounds else 1)
        stream = with_noise(stream, plan.input_noise, seed=setup.seed, first=first)
    validation = (
        None if validator else ordered_batches(setup, problem.validation, static=on_tpu, keep_mean=True)
    )
    samples, model.samples = model.samples, min(model.samples, plan.validation_samples)
    try:
        model.fit(
            stream,
            epochs=plan.epochs,
            initial_epoch=first_epoch,
            steps_per_epoch=plan.steps_per_epoch,
            validation_data=validation,
            callbacks=[*callbacks, *watchers],
            verbose=0,
            posterior_data=posterior_rows(setup, model),
        )
    finally:
        model.samples = samples
    if pays_to_compile:
        model.compile(model.optimizer)
    if refits_noise:
        fit_held_out_noise(setup, model)


def _stream(setup: TrainingSetup, first_epoch: int, round_steps: int | None) -> tf.data.Dataset:
    """The training batches; with `round_steps`, that many of them in each element."""
    plan, train, mixes = setup.plan, setup.problem.train, setup.settings.augmix
    start = {"seed": setup.seed, "first_epoch": first_epoch}
    if round_steps and isinstance(train, ArraySplit | MemberRows) and not (plan.crop_and_flip or mixes):
        return rounds.rounds_in_memory(train, plan, round_steps, **start)
    stream = batches.training_batches(
        train, plan, augmix_pixel_max=setup.pixel_max if mixes else None, **start
    )
    return stream.rebatch(round_steps * plan.batch_size, drop_remainder=True) if round_steps else stream


def _keeper(setup: TrainingSetup, *, by_squared_error: bool) -> KeepBest:
    plan = setup.plan

    def ceiling(lowest: float) -> float:
        if by_squared_error or setup.problem.task == "classification":
            return lowest * (1 + plan.tolerance)
        return lowest + plan.tolerance / 2  # A density's NLL has no zero. It is half the log of the error.

    monitor = "val_mse" if by_squared_error else "val_nll"
    return KeepBest(monitor, plan.patience, first_epoch=plan.first_whole_kl_epoch, ceiling=ceiling)


def steps_per_execution(steps_per_epoch: int, most: int = _MOST_STEPS_PER_EXECUTION) -> int:
    """The largest divisor of `steps_per_epoch` up to `most`. Any other number would overrun the epoch."""
    return max(n for n in range(1, most + 1) if steps_per_epoch % n == 0)
