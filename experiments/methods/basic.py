"""The methods that are a choice of layers, and the deep ensemble."""

import math

import bayesian_layers as bl
from bayesian_layers.experiments.job import Job
from bayesian_layers.experiments.methods import register

_DIVERSITY = {"weights": bl.variational.WeightDiversity, "functions": bl.variational.FunctionDiversity}


def from_layers(job: Job) -> bl.BayesianModel:
    """Trains the architecture with the layers of the factory that has the method's name."""
    penalties = [_DIVERSITY[job.settings.diversity]()] if job.settings.diversity else []
    return job.fit(job.wrap(job.network(job.method)), penalties=penalties)


register("deterministic")(from_layers)
register("mc-dropout")(from_layers)
register("mfvi")(from_layers)
register("batch-ensemble")(from_layers)
register("rank1")(from_layers)
register("rank1-cauchy")(from_layers)


@register("sngp", ood_score="dempster_shafer")
@register("mcd-gp", ood_score="dempster_shafer")
def with_gp_head(job: Job) -> bl.BayesianModel:
    """Fits the mean-field factor too, but never below the theory's: near rows cannot vouch for far ones."""
    model = from_layers(job)
    if not job.settings.recipe:  # A published recipe has its own.
        bl.gp.fit_mean_field_factor(model, job.dataset("validation"), bounds=(math.pi / 8, 1000.0))
    return model


@register("ensemble")
def ensemble(job: Job) -> bl.BayesianModel:
    """Plain networks, each from its own start and in its own data order (Lakshminarayanan et al., 2017)."""
    others = [job.member(index) for index in range(1, job.settings.ensemble_size)]
    return job.combine([job.plain(), *(other.fit(other.wrap(other.network())) for other in others)])
