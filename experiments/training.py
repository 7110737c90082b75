"""The one call of `model.fit` behind every method."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers import shift
from bayesian_layers._compat.private import layers_of
from bayesian_layers.experiments import batches
from bayesian_layers.experiments.checkpoints import Checkpoint, KeepBest
from bayesian_layers.experiments.data import Split
from bayesian_layers.experiments.fused_norm import fused_batch_norm
from bayesian_layers.experiments.optimizers import l2_penalties, make_optimizer
from bayesian_layers.experiments.progress import Progress
from bayesian_layers.experiments.strategies import agree, is_chief
from bayesian_layers.inference._posterior import learned_noise
from bayesian_layers.layers.base import PosteriorLayer, VariationalLayer

if TYPE_CHECKING:
    from bayesian_layers.experiments.job import Job

CHECKPOINTS = "checkpoints"
_MOST_STEPS_PER_EXECUTION = 200
_FEWEST_STEPS_FOR_XLA = 1000  # On a CPU, compiling takes as long as this many steps of a small network.


def fit(
    job: "Job",
    model: bl.BayesianModel,
    stage: str,
    optimizer: keras.Optimizer | None,
    callbacks: Sequence[keras.callbacks.Callback],
    penalties: Sequence[Any],
) -> None:
    """Trains `model` by `job.plan`, with `stage` naming its checkpoint and its logs."""
    plan, problem, chief = job.plan, job.problem, is_chief(job.strategy)
    on_tpu = job.settings.strategy == "tpu"
    # The noise is then set last, so an epoch is judged by its errors and not by the noise it had reached.
    refits_noise = plan.keep_best and learned_noise(model) is not None
    penalties = [*penalties, *l2_penalties(model, plan)]
    if job.settings.augmix:
        penalties.append(shift.JensenShannonConsistency())
    is_small = job.settings.architecture == "mlp" and job.settings.strategy == "default"
    pays_to_compile = is_small and plan.steps >= _FEWEST_STEPS_FOR_XLA
    # Batch callbacks run once an execution, so a collector of weights needs several between its visits.
    most_steps = min([_MOST_STEPS_PER_EXECUTION, *(getattr(c, "thin", 0) // 4 or 1 for c in callbacks)])
    groups_steps = on_tpu or pays_to_compile
    bl.set_num_examples(model, problem.train.rows)
    for layer in layers_of(model, VariationalLayer):
        layer.kl_weight *= job.settings.kl_weight
    model.compile(
        optimizer or make_optimizer(model, plan),
        penalties=penalties,
        split_batch=job.settings.split_batch,
        metrics=[keras.metrics.MeanSquaredError("mse")] if refits_noise else None,
        jit_compile=False if problem.has_strings else pays_to_compile or "auto",
        steps_per_execution=steps_per_execution(plan.steps_per_epoch, most_steps) if groups_steps else 1,
    )

    if pays_to_compile:  # Validating and predicting run too few times to repay it.
        model.make_train_function()
        model.jit_compile = False

    callbacks = list(callbacks)
    if plan.kl_annealing:
        callbacks.append(bl.KLAnnealing(steps=math.ceil(plan.kl_annealing * plan.steps)))
    if plan.keep_best:
        callbacks.insert(0, KeepBest("val_mse" if refits_noise else "val_nll"))
    checkpoint = Checkpoint(job.folder / CHECKPOINTS / f"{stage}.npz", callbacks, writes=chief)
    agree(job.strategy, checkpoint.epochs_done, "the checkpoint to resume from")
    if chief and job.settings.tensorboard:
        logs = str(job.folder / "tensorboard" / stage)
        callbacks.append(keras.callbacks.TensorBoard(logs, write_graph=False))
    callbacks.append(checkpoint)
    if chief:  # After the checkpoint: an epoch that has been shown has been saved.
        label = job.method if stage == "fit0" else f"{job.method} {stage.removesuffix('-fit0')}"
        callbacks.append(Progress(label))
        if checkpoint.epochs_done:
            print(f"{label}  resumes after epoch {checkpoint.epochs_done} of {plan.epochs}", flush=True)

    stream = batches.training_batches(
        problem.train,
        plan,
        seed=job.seed,
        first_epoch=checkpoint.epochs_done,
        augmix_pixel_max=problem.schema.pixel_max if job.settings.augmix else None,
    )
    samples, model.samples = model.samples, min(model.samples, plan.validation_samples)
    try:
        with fused_batch_norm(model):
            model.fit(
                stream,
                epochs=plan.epochs,
                initial_epoch=checkpoint.epochs_done,
                steps_per_epoch=plan.steps_per_epoch,
                validation_data=ordered_batches(job, problem.validation, static=on_tpu, keep_mean=True),
                callbacks=callbacks,
                verbose=0,
                posterior_data=posterior_rows(job, model),
            )
    finally:
        model.samples = samples
    if pays_to_compile:
        model.compile(model.optimizer)
    if refits_noise:
        job.with_held_out_noise(model)


def posterior_rows(job: "Job", model: bl.BayesianModel) -> tf.data.Dataset | None:
    """The training rows for the pass that a GP head needs; None for a model without one."""
    if not layers_of(model, PosteriorLayer):
        return None
    return ordered_batches(job, job.problem.train, static=job.settings.strategy == "tpu")


def ordered_batches(
    job: "Job", split: Split, *, static: bool = False, keep_mean: bool = False
) -> tf.data.Dataset:
    """Each row once. With `static`, weightless rows fill the last batch; `keep_mean` makes up for them."""
    size = (
        job.plan.batch_size if static or job.settings.architecture != "mlp" else max(job.plan.batch_size, 512)
    )
    dataset = split.dataset(size)
    if static:
        dataset = batches.filled(
            dataset, size, math.ceil(split.rows / size) * size / split.rows if keep_mean else 1
        )
    return batches.sharded(dataset)


def steps_per_execution(steps_per_epoch: int, most: int = _MOST_STEPS_PER_EXECUTION) -> int:
    """The most steps to run at once that divide an epoch: any other number would overrun it."""
    return max(n for n in range(1, most + 1) if steps_per_epoch % n == 0)
