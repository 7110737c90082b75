"""The methods that are a choice of layers and nothing more, and the deep ensemble."""

import bayesian_layers as bl
from bayesian_layers.experiments.job import Job
from bayesian_layers.experiments.methods import register

_MEMBERS = 4


def from_layers(job: Job) -> bl.BayesianModel:
    """Trains the architecture with the layers of the factory that has the method's name."""
    return job.fit(job.wrap(job.network(job.method)))


register("deterministic")(from_layers)
register("mc-dropout")(from_layers)
register("mfvi")(from_layers)
register("batch-ensemble")(from_layers)
register("rank1")(from_layers)
register("rank1-cauchy")(from_layers)
register("sngp")(from_layers)
register("mcd-gp")(from_layers)


@register("ensemble")
def ensemble(job: Job) -> bl.BayesianModel:
    """Plain networks, each from its own start and in its own data order (Lakshminarayanan et al., 2017)."""
    members = [job.member(index) for index in range(_MEMBERS)]
    return job.combine([member.fit(member.wrap(member.network())) for member in members])
