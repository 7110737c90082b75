"""Networks that end in a Gaussian-process head."""

import math

import numpy as np

from bayesian_layers import gp
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.methods.from_layers import from_layers

_MOST_REGRESSION_EPOCHS = 10  # A step costs three times a plain MLP's, and the head fits sooner.
_BARE_AMPLITUDE = 25.0


@register("sngp", ood_score="dempster_shafer", any_likelihood=True)
@register("mcd-gp", ood_score="dempster_shafer", any_likelihood=True)
def with_gp_head(job: Job) -> BayesianModel:
    """Trains a network with a GP head, then fits its mean-field factor on the validation rows.

    The factor is kept above the theoretical pi / 8: validation rows lie near the training data, and say
    nothing about the uncertainty needed far from it. Averaging over dropout softens an MLP's class
    probabilities already, so there the floor is a quarter of that.
    """
    is_mlp, floor = job.settings.architecture == "mlp", math.pi / 8
    if is_mlp and job.problem.task == "regression" and not job.settings.epochs:
        job = job.with_plan(epochs=min(job.plan.epochs, _MOST_REGRESSION_EPOCHS))
    if is_mlp and job.problem.task == "classification" and job.method == "mcd-gp":
        floor /= 4
    if job.plan.model_options.get("hidden_units") == ():
        job, floor = _for_a_bare_head(job)
    model = from_layers(job)
    if not job.settings.recipe:  # A published recipe has its own.
        gp.fit_mean_field_factor(model, job.dataset("validation"), bounds=(floor, 1000.0))
    return model


def _for_a_bare_head(job: Job) -> tuple[Job, float]:
    """The job, and the least mean-field factor, for a head with no layer below it to learn a scale.

    The length scale is the typical distance between two rows. Classes get a wide prior, since a pretrained
    backbone's features leave few of them in doubt, and a factor that is as much smaller.
    """
    features = np.asarray(job.problem.preprocess(job.arrays("train")[0]), np.float64)
    options, floor = {"length_scale": math.sqrt(2 * features.var(0).sum()) or 1.0}, math.pi / 8
    if job.problem.task == "classification":
        options["amplitude"], floor = _BARE_AMPLITUDE, floor / _BARE_AMPLITUDE**2
        job = job.with_plan(learning_rate=job.settings.learning_rate or job.plan.learning_rate / 4)
    return job.with_plan(method_options={"head_options": options}), floor
