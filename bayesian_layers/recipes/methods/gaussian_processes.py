"""Exact, infinite-width, sparse and deep Gaussian processes."""

from typing import Any

import keras
import numpy as np

from bayesian_layers import gp, kernels
from bayesian_layers.gp.closed_form import fit_regression
from bayesian_layers.gp.evidence import Observations
from bayesian_layers.gp.exact import require_small
from bayesian_layers.layers.base import set_num_examples
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register

_CLUSTERED_ROWS, _SOLVED_ROWS = 5000, 2048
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


@register("gp", **_EXACT)
def exact(job: Job) -> BayesianModel:
    """A Matérn kernel on the preprocessed inputs, with a length scale for each."""
    return _exact(job, kernels.Matern())


@register("nngp", **_EXACT)
def infinite_width(job: Job) -> BayesianModel:
    return _exact(job, kernels.NNGP())


def _faster(job: Job) -> Job:
    return job.with_plan(
        learning_rate=job.settings.learning_rate or _RATE_MULTIPLIER * job.plan.learning_rate
    )


@register("sparse-gp", ood_score="gp_variance", models=("mlp",))
def sparse(job: Job) -> BayesianModel:
    """A regression is solved in closed form, unless the flags ask for training. Classes are trained."""
    settings, rows = job.settings, job.problem.train.rows
    asks_for_training = settings.epochs or settings.learning_rate or settings.kl_weight != 1
    if job.problem.task == "regression" and not asks_for_training:
        return _solved_sparse(job)
    inputs, features = job.features()
    layer = gp.SparseGP(job.problem.num_outputs, name="head")
    network = keras.Model(inputs, layer(features))
    x, *_ = next(iter(job.problem.train.dataset(_CLUSTERED_ROWS, seed=job.seed)))
    layer.adapt(keras.Model(inputs, features)(x))
    return _faster(job).fit(job.wrap(network))


def _solved_sparse(job: Job) -> BayesianModel:
    train, (inputs, features) = job.problem.train, job.features()
    points = min(train.rows, round(16 * train.rows**0.5), 1024)
    layer = gp.SparseGP(job.problem.num_outputs, num_inducing=points, kernel=kernels.Matern(), name="head")
    model, encode = job.wrap(keras.Model(inputs, layer(features))), keras.Model(inputs, features)
    likelihood = model.likelihood

    def observations(x: Any, y: Any, weight: Any = 1.0) -> Observations:
        weight = np.ones(len(y)) * np.asarray(weight)
        parts = np.float64(encode(x)), likelihood.standardised(np.float64(y)), weight, np.zeros((len(y), 1))
        return Observations(*(part[weight > 0] for part in parts))

    sample = observations(*next(iter(train.dataset(_CLUSTERED_ROWS, seed=job.seed))))
    batches = (observations(*batch) for batch in train.dataset(_SOLVED_ROWS))
    given = likelihood.given_scale and likelihood.given_scale / float(likelihood.target_scale.mean())
    noise = fit_regression(layer, sample, batches, given)
    if not given:
        likelihood.fit_noise(np.ones(layer.units) * (noise * likelihood.target_scale) ** 2)
    set_num_examples(model, train.rows)
    return model


@register("deep-gp", ood_score="gp_variance", models=("mlp", "lenet", "wrn"))
def deep(job: Job) -> BayesianModel:
    """Two GP layers on the inputs, or in place of a convolutional network's head."""
    if job.settings.architecture == "mlp":
        (inputs, features), job = job.features(), _faster(job)
    else:
        body = job.network()
        inputs, features = body.input, body.get_layer("head").input
    stack = gp.deep_network(features, job.problem.num_outputs, dtype="float32")
    return job.fit(job.wrap(keras.Model(inputs, stack.output)))
