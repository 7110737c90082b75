"""Networks that end in a Gaussian-process head."""

import math

from bayesian_layers import gp
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.methods.from_layers import from_layers

_MOST_REGRESSION_EPOCHS = 10  # A step costs three times a plain MLP's, and the head fits sooner.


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
    model = from_layers(job)
    if not job.settings.recipe:  # A published recipe has its own.
        gp.fit_mean_field_factor(model, job.dataset("validation"), bounds=(floor, 1000.0))
    return model
