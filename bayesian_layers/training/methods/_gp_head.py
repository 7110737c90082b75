"""What the networks that end in a Gaussian-process head share."""

import math

import numpy as np

from bayesian_layers import gp
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.networks import preprocess

_MOST_REGRESSION_EPOCHS = 10
_BARE_AMPLITUDE = 25.0


def gp_head_defaults(planner: Planner) -> None:
    dataset, plan = planner.dataset, planner.plan
    if planner.is_mlp and dataset.task == "regression" and plan.epochs > _MOST_REGRESSION_EPOCHS:
        reason = "A step costs three times a plain MLP's, and the head fits sooner."
        planner.choose(reason, epochs=_MOST_REGRESSION_EPOCHS)
    planner.choose_own(
        "It is the theoretical pi / 8. Validation rows say nothing of the uncertainty needed far from them.",
        least_mean_field_factor=math.pi / 8,
    )
    if dataset.form == "features":
        _for_a_bare_head(planner)


def _for_a_bare_head(planner: Planner) -> None:
    """It has no layer below it to learn a scale."""
    dataset = planner.dataset
    features = np.asarray(preprocess(dataset, dataset.train.arrays()[0]), np.float64)
    head = {"length_scale": math.sqrt(2 * features.var(0).sum()) or 1.0}
    if dataset.task == "classification":
        head["amplitude"] = _BARE_AMPLITUDE
        reason = "A backbone's features leave few classes in doubt, so their prior is wide."
        planner.choose(reason, learning_rate=planner.plan.learning_rate / 4)
        planner.choose_own(reason, least_mean_field_factor=math.pi / 8 / _BARE_AMPLITUDE**2)
    reason = "The length scale is the typical distance between two rows."
    planner.choose(reason, factory_options={"head_options": head})


def with_mean_field_factor(job: Job, model: BayesianModel) -> BayesianModel:
    """Fits to the validation rows how much the head's variance softens the probabilities."""
    if not job.options.recipe:  # A published recipe has its own.
        bounds = (job.plan.own["least_mean_field_factor"], 1000.0)
        gp.fit_mean_field_factor(model, job.batches("validation"), bounds=bounds)
    return model
