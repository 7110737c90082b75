"""Compiles a model and calls Keras's `fit`, by a plan."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers import shift
from bayesian_layers._compat.private import layers_of
from bayesian_layers.callbacks import KLAnnealing
from bayesian_layers.data import Dataset
from bayesian_layers.inference._posterior import learned_noise
from bayesian_layers.layers.base import PosteriorLayer, VariationalLayer, set_num_examples
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.best_epoch import KeepBest, LoggedScore, Validator
from bayesian_layers.training.loop.batches import ordered_batches, training_batches
from bayesian_layers.training.loop.compiled_steps import MOST_ROWS, CompiledSteps
from bayesian_layers.training.loop.optimizers import l2_penalties, make_optimizer
from bayesian_layers.training.loop.progress import Progress
from bayesian_layers.training.plan import Plan
from bayesian_layers.training.workspace import Workspace

_MOST_STEPS_PER_EXECUTION = 200


def fit(
    model: BayesianModel,
    dataset: Dataset,
    plan: Plan,
    *,
    seed: int,
    name: str,
    workspace: Workspace,
    progress: Progress,
    optimizer: keras.Optimizer | None,
    callbacks: Sequence[keras.callbacks.Callback],
    penalties: Sequence[Any],
    validator: Validator | None,
    member_rows: np.ndarray | None,
) -> None:
    """Trains `model`. `name` is that of its checkpoint, and `Job.fit` describes the other arguments."""
    if member_rows is not None:
        plan = dataclasses.replace(plan, batch_size=len(member_rows) * plan.batch_size, split_batch=True)
    uses_xla = plan.steps >= plan.xla_from_steps and not dataset.has_strings
    steps = _steps_per_execution(plan, callbacks, uses_xla)
    # The noise is fitted after training, so the best epoch is chosen by squared error and not by NLL.
    by_error = plan.keep_best and validator is None and learned_noise(model) is not None

    set_num_examples(model, dataset.train.rows)
    for layer in layers_of(model, VariationalLayer):
        layer.kl_weight *= plan.kl_weight
    consistency = [shift.JensenShannonConsistency()] if plan.augmix else []
    model.compile(
        optimizer or make_optimizer(model, plan),
        penalties=[*penalties, *l2_penalties(model, plan), *consistency],
        split_batch=plan.split_batch,
        metrics=[keras.metrics.MeanSquaredError("mse")] if by_error else None,
        jit_compile=False if dataset.has_strings or uses_xla else "auto",
        steps_per_execution=steps,
    )

    callbacks = list(callbacks)
    if plan.keep_best:
        is_density = dataset.task == "regression" and not by_error
        judge = validator or LoggedScore("val_mse" if by_error else "val_nll")
        callbacks.insert(0, keep_best(judge, plan, is_density=is_density))
    if plan.kl_annealing:
        callbacks.append(KLAnnealing(steps=math.ceil(plan.kl_annealing * plan.steps)))
    checkpoints, first_epoch = workspace.resume(name, callbacks, plan.epochs)
    # In this order, only finite weights are saved, and an epoch that has been shown has been saved.
    callbacks += [RequireFinite(workspace.advice_on_divergence), *checkpoints, progress]
    callbacks += [_FewerDraws(model, plan.validation_samples), *([CompiledSteps()] if uses_xla else [])]

    stream = training_batches(
        dataset,
        plan,
        seed=seed,
        first_epoch=first_epoch,
        joined=steps if uses_xla else 1,
        member_rows=member_rows,
    )
    validation = ordered_batches(dataset, "validation", plan, padded=plan.static_shapes, keep_mean=True)
    model.fit(
        stream,
        epochs=plan.epochs,
        initial_epoch=first_epoch,
        steps_per_epoch=plan.steps_per_epoch,
        validation_data=None if validator and plan.keep_best else validation,
        callbacks=callbacks,
        verbose=0,
        posterior_data=posterior_rows(model, dataset, plan),
    )
    if plan.steps >= plan.xla_from_steps:
        model.compile(model.optimizer)


def keep_best(validator: Validator, plan: Plan, *, is_density: bool = False) -> KeepBest:
    """Only epochs at the KL's full weight count.

    Args:
        is_density: the loss is a density's NLL. That has no zero, and is half the log of a squared error.
    """
    return KeepBest(
        validator,
        tolerance=0.0 if is_density else plan.tolerance,
        margin=plan.tolerance / 2 if is_density else 0.0,
        patience=plan.patience,
        first_epoch=plan.first_whole_kl_epoch,
    )


def posterior_rows(model: BayesianModel, dataset: Dataset, plan: Plan) -> tf.data.Dataset | None:
    """The training rows for `fit_posterior`, or None if the model has no GP head."""
    if not layers_of(model, PosteriorLayer):
        return None
    return ordered_batches(dataset, "train", plan, padded=plan.static_shapes)


def _steps_per_execution(plan: Plan, callbacks: Sequence[Any], uses_xla: bool) -> int:
    """A divisor of the epoch's steps. Any other number would overrun the epoch."""
    if not plan.static_shapes and plan.steps < plan.xla_from_steps:
        return 1
    # Batch callbacks run once per execution, so one that samples every `thin` steps needs short ones.
    most = min([_MOST_STEPS_PER_EXECUTION, *(getattr(c, "thin", 0) // 4 or 1 for c in callbacks)])
    if uses_xla:
        most = min(most, MOST_ROWS // plan.batch_size or 1)
    return max(steps for steps in range(1, most + 1) if plan.steps_per_epoch % steps == 0)


class _FewerDraws(keras.callbacks.Callback):
    """A few draws rank the epochs. All of them are back when `fit` goes on to set the noise."""

    def __init__(self, model: BayesianModel, samples: int) -> None:
        super().__init__()
        self._samples, model.samples = model.samples, min(model.samples, samples)

    def on_train_end(self, logs: Any = None) -> None:
        self.model.samples = self._samples


class RequireFinite(keras.callbacks.Callback):
    """Raises as soon as training has diverged."""

    def __init__(self, advice: Callable[[], str]) -> None:
        super().__init__()
        self._advice, self._epoch = advice, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(loss := float(logs["loss"])):
            raise self._diverged(f"The loss is not finite ({loss})")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not all(np.isfinite(weight.numpy()).all() for weight in self.model.trainable_weights):
            raise self._diverged("A weight is not finite")

    def _diverged(self, cause: str) -> ValueError:
        return ValueError(f"{cause} in epoch {self._epoch + 1}, so training stopped. {self._advice()}")
