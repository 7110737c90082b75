"""Exact, infinite-width, sparse and deep Gaussian processes."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from bayesian_layers import gp, kernels
from bayesian_layers.gp.closed_form import fit_classes, fit_regression
from bayesian_layers.gp.evidence import Observations
from bayesian_layers.gp.exact import require_small
from bayesian_layers.layers.base import set_num_examples
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.training.plan import fit_to_rows
from bayesian_layers.recipes.training.small_tables import need_for_regularization

_CLUSTERED_ROWS, _SOLVED_ROWS = 5000, 2048
_POINTS_PER_ROOT, _MOST_POINTS = 16, 1024  # Inducing points grow as the square root of the rows.
_MOST_SCALES = 32
_CLEAR_CLASSES = 0.2  # Below this need for regularisation, classes hardly overlap.
_FEW_ROWS, _DEEP_STEPS, _DEEP_BATCH, _DEEP_EPOCHS = 3000, 1500, 128, 10
_LEAST_KL_WEIGHT, _LOGIT_AMPLITUDE = 0.1, 3.0
_RATE_MULTIPLIER = (
    4  # Multiplies the learning rate: weights with an N(0, 1) prior are larger than a network's.
)


def _few_rows(job: Job) -> None:
    require_small(job.problem.train.rows)


_EXACT: dict[str, Any] = {
    "ood_score": "gp_variance",
    "models": ("mlp",),
    "distributed": False,
    "check": _few_rows,
}


def _exact(job: Job, kernel: kernels.Kernel) -> BayesianModel:
    inputs, features = job.features()
    layer = gp.ExactGP(
        job.problem.num_outputs, capacity=job.problem.train.rows, kernel=kernel, seed=job.seed, name="head"
    )
    model = job.wrap(keras.Model(inputs, layer(features)))
    model.fit_posterior(job.dataset("train"))
    return model


def _has_clear_classes(job: Job) -> bool:
    """Whether a kernel with one length scale already tells the classes of a small table apart."""
    need = need_for_regularization(job.problem) if job.problem.task == "classification" else None
    return need is not None and need < _CLEAR_CLASSES


def _matern(job: Job) -> kernels.Kernel:
    """With a length scale for each input, unless there are many and one will do: they would overfit."""
    _, features = job.features()
    return kernels.Matern(per_input=features.shape[1] <= _MOST_SCALES or not _has_clear_classes(job))


@register("gp", **_EXACT)
def exact(job: Job) -> BayesianModel:
    """A Matérn kernel on the preprocessed inputs."""
    return _exact(job, _matern(job))


@register("nngp", **_EXACT)
def infinite_width(job: Job) -> BayesianModel:
    return _exact(job, kernels.NNGP())


def _faster(job: Job) -> Job:
    return job.with_plan(
        learning_rate=job.settings.learning_rate or _RATE_MULTIPLIER * job.plan.learning_rate
    )


@register("sparse-gp", ood_score="gp_variance", models=("mlp",))
def sparse(job: Job) -> BayesianModel:
    """Solved in closed form where that is accurate, unless the flags ask for training.

    Regression on class indicators gives poor probabilities where classes overlap, so those are trained.
    """
    settings = job.settings
    if settings.epochs or settings.learning_rate or settings.kl_weight != 1 or settings.augmix:
        return _trained_sparse(job)
    is_solved = job.problem.task == "regression" or _has_clear_classes(job)
    return _solved_sparse(job) if is_solved else _trained_sparse(job)


def _trained_sparse(job: Job) -> BayesianModel:
    inputs, features = job.features()
    layer = gp.SparseGP(job.problem.num_outputs, name="head")
    network = keras.Model(inputs, layer(features))
    x, *_ = next(iter(job.problem.train.dataset(_CLUSTERED_ROWS, seed=job.seed)))
    layer.adapt(keras.Model(inputs, features)(x))
    return _faster(job).fit(job.wrap(network))


def _solved_sparse(job: Job) -> BayesianModel:
    train, units, (inputs, features) = job.problem.train, job.problem.num_outputs, job.features()
    points = min(train.rows, round(_POINTS_PER_ROOT * train.rows**0.5), _MOST_POINTS)
    layer = gp.SparseGP(units, num_inducing=points, kernel=_matern(job), name="head")
    model, encode = job.wrap(keras.Model(inputs, layer(features))), keras.Model(inputs, features)
    likelihood = model.likelihood
    set_num_examples(model, train.rows)

    def observations(x: Any, y: Any, weight: Any = 1.0) -> Observations:
        if likelihood.is_classification:
            targets = np.equal.outer(np.asarray(y), range(units)) - 1 / units
        else:
            targets = likelihood.standardised(np.asarray(y, np.float64))
        weight, no_mean = np.ones(len(y)) * np.asarray(weight), np.zeros((len(y), 1))
        parts = np.asarray(encode(x), np.float64), targets, weight, no_mean
        return Observations(*(part[weight > 0] for part in parts))

    sample = observations(*next(iter(train.dataset(_CLUSTERED_ROWS, seed=job.seed))))
    batches = (observations(*batch) for batch in train.dataset(_SOLVED_ROWS))
    if likelihood.is_classification:
        fit_classes(layer, sample, batches, likelihood)
    elif likelihood.given_scale is None:
        noise = fit_regression(layer, sample, batches, None) * likelihood.target_scale
        likelihood.fit_noise(np.ones(units) * noise**2)
    else:
        fit_regression(layer, sample, batches, likelihood.given_scale / float(likelihood.target_scale.mean()))
    return model


@register("deep-gp", ood_score="gp_variance", models=("mlp", "lenet", "wrn"))
def deep(job: Job) -> BayesianModel:
    """Two GP layers on the inputs, or in place of a convolutional network's head."""
    options: dict[str, Any] = {}
    if job.settings.architecture == "mlp":
        is_small = job.problem.train.rows <= _FEW_ROWS
        if is_small and (need := need_for_regularization(job.problem)) is not None:
            job, options = _for_few_rows(job), _small_table_options(job, need)
        (inputs, features), job = job.features(), _faster(job)
    else:
        body = job.network()
        inputs, features = body.input, body.get_layer("head").input
    stack = gp.deep_network(features, job.problem.num_outputs, dtype="float32", **options)
    return job.fit(job.wrap(keras.Model(inputs, stack.output)))


def _for_few_rows(job: Job) -> Job:
    """Fewer and larger steps, since much of a step's cost is in the posterior and not in the rows."""
    if job.settings.epochs or job.settings.batch_size:
        return job
    plan = dataclasses.replace(job.plan, batch_size=_DEEP_BATCH, epochs=_DEEP_EPOCHS)
    plan = fit_to_rows(plan, job.settings, job.problem.train.rows, job.strategy.num_replicas_in_sync)
    passes = math.ceil(_DEEP_STEPS / plan.steps)
    return dataclasses.replace(
        job, plan=dataclasses.replace(plan, steps_per_epoch=passes * plan.steps_per_epoch)
    )


def _small_table_options(job: Job, need: float) -> dict[str, Any]:
    """On few rows the whole KL costs more than a hidden layer gains, and training turns that layer off.

    So the KL's weight falls with the table's need for regularisation. A noisy table keeps all of it.
    """
    weight = max(round(need, 1), _LEAST_KL_WEIGHT)
    if weight < 1:
        job.tell(f"The deep GP's KL has a weight of {weight:g}, which keeps its hidden layer in use.")
    is_regression = job.problem.task == "regression"
    kernel = kernels.Matern() if is_regression else kernels.RBF(amplitude=_LOGIT_AMPLITUDE, per_input=False)
    return {"kl_weight": weight, "initial_scale": 0.1, "kernel": kernel}
