"""Networks that end in a Gaussian-process head."""

import math

from bayesian_layers import gp
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.methods.from_layers import from_layers


@register("sngp", ood_score="dempster_shafer", any_likelihood=True)
@register("mcd-gp", ood_score="dempster_shafer", any_likelihood=True)
def with_gp_head(job: Job) -> BayesianModel:
    """Trains a network with a GP head, then fits its mean-field factor on the validation rows.

    The factor is kept above the theoretical pi / 8: validation rows lie near the training data, and say
    nothing about the uncertainty needed far from it.
    """
    model = from_layers(job)
    if not job.settings.recipe:  # A published recipe has its own.
        gp.fit_mean_field_factor(model, job.dataset("validation"), bounds=(math.pi / 8, 1000.0))
    return model
