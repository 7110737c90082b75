"""A Gaussian process on inducing points (Titsias, 2009; Hensman et al., 2013)."""

from typing import Any

import keras
import numpy as np

from bayesian_layers import gp, kernels
from bayesian_layers.gp.closed_form import fit_classes, fit_regression
from bayesian_layers.gp.solutions import Observations
from bayesian_layers.layers.base import set_num_examples
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._gaussian_process import (
    choose_faster_rate,
    choose_length_scales,
    has_clear_classes,
)
from bayesian_layers.training.networks import flat_features

_CLUSTERED_ROWS, _SOLVED_ROWS = 5000, 2048
_POINTS_PER_ROOT, _MOST_POINTS = 16, 1024


def _defaults(planner: Planner) -> None:
    """Regression on class indicators gives poor probabilities where classes overlap, so those are trained."""
    options, rows = planner.options, planner.dataset.train.rows
    asks_for_training = options.epochs or options.learning_rate or options.kl_weight != 1 or options.augmix
    if asks_for_training or not (planner.dataset.task == "regression" or has_clear_classes(planner)):
        choose_faster_rate(planner)
        return
    planner.without_loop()
    choose_length_scales(planner)
    planner.choose_own(
        "It is solved in closed form, on a number of points that grows as the root of the rows.",
        inducing_points=min(rows, round(_POINTS_PER_ROOT * rows**0.5), _MOST_POINTS),
    )


@METHODS.register(
    "sparse-gp", ood_score="gp_variance", models=("mlp",), fits_own_noise=True, defaults=_defaults
)
def sparse_gp(job: Job) -> BayesianModel:
    return _solved(job) if "inducing_points" in job.plan.own else _trained(job)


def _trained(job: Job) -> BayesianModel:
    inputs, features = flat_features(job.dataset)
    layer = gp.SparseGP(job.dataset.num_outputs, name="head")
    network = keras.Model(inputs, layer(features))
    x, *_ = next(iter(job.dataset.train.batches(_CLUSTERED_ROWS, seed=job.seed)))
    layer.adapt(keras.Model(inputs, features)(x))
    return job.fit(job.wrap(network))


def _solved(job: Job) -> BayesianModel:
    train, units, (inputs, features) = job.dataset.train, job.dataset.num_outputs, flat_features(job.dataset)
    kernel = kernels.Matern(per_input=job.plan.own["scale_per_input"])
    layer = gp.SparseGP(units, num_inducing=job.plan.own["inducing_points"], kernel=kernel, name="head")
    model, encode = job.wrap(keras.Model(inputs, layer(features))), keras.Model(inputs, features)
    likelihood = model.likelihood
    set_num_examples(model, train.rows)

    def observations(x: Any, y: Any, weight: Any = 1.0) -> Observations:
        if likelihood.is_classification:
            targets = np.equal.outer(np.asarray(y), range(units)) - 1 / units
        else:
            targets = likelihood.standardised(np.asarray(y, np.float64) - likelihood.origin)
        weight, no_mean = np.ones(len(y)) * np.asarray(weight), np.zeros((len(y), 1))
        parts = np.asarray(encode(x), np.float64), targets, weight, no_mean
        return Observations(*(part[weight > 0] for part in parts))

    sample = observations(*next(iter(train.batches(_CLUSTERED_ROWS, seed=job.seed))))
    batches = (observations(*batch) for batch in train.batches(_SOLVED_ROWS))
    if likelihood.is_classification:
        fit_classes(layer, sample, batches, likelihood)
    elif likelihood.given_scale is None:
        noise = fit_regression(layer, sample, batches, None) * likelihood.target_scale
        likelihood.fit_noise(np.ones(units) * noise**2)
    else:
        fit_regression(layer, sample, batches, likelihood.given_scale / float(likelihood.target_scale.mean()))
    return model
