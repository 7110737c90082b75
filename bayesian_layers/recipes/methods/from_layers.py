"""The methods that are a choice of layers, and the deep ensemble."""

import numpy as np

from bayesian_layers import models, variational
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.training.finishing import posterior_rows

_DIVERSITY = {"weights": variational.WeightDiversity, "functions": variational.FunctionDiversity}
_WITHOUT_DROPOUT = {"mc-dropout": "deterministic", "mcd-gp": "sngp"}


def from_layers(job: Job) -> BayesianModel:
    """Trains the architecture with the layers of the factory that has the method's name."""
    if job.text and job.method in _WITHOUT_DROPOUT:
        return _dropout_left_on(job, job.plain(_WITHOUT_DROPOUT[job.method]))
    kind, weight = job.settings.diversity, job.settings.diversity_weight
    penalties = [_DIVERSITY[kind](weight or _DIVERSITY[kind].weight)] if kind else []
    return job.fit(job.wrap(job.network(job.method)), penalties=penalties)


def _dropout_left_on(job: Job, trained: BayesianModel) -> BayesianModel:
    """BERT trains with dropout under every method, so Monte Carlo dropout needs no training of its own."""
    model = job.wrap(models.convert(trained.network, "mc-dropout").network, trained.likelihood)
    if (rows := posterior_rows(job, model)) is not None:
        model.fit_posterior(rows)
    return job.with_held_out_noise(model)


register("deterministic", any_likelihood=True)(from_layers)
register("mc-dropout", any_likelihood=True)(from_layers)
register("batch-ensemble", any_likelihood=True)(from_layers)
register("rank1", any_likelihood=True)(from_layers)


@register("mfvi", any_likelihood=True)
@register("rank1-cauchy", any_likelihood=True)
def annealed(job: Job) -> BayesianModel:
    """Anneals the KL term. At full weight from the start, its noise stops units from learning."""
    return from_layers(job if job.settings.recipe else job.with_plan(kl_annealing=0.8))


@register("ensemble", any_likelihood=True)
def ensemble(job: Job) -> BayesianModel:
    """Plain networks, each from its own start and in its own data order (Lakshminarayanan et al., 2017).

    On a table the members are one network, and so train side by side.
    """
    settings = job.settings
    if job.problem.is_table and settings.architecture == "mlp" and settings.strategy == "default":
        random = np.random.default_rng(job.seed)
        places = np.stack([random.permutation(job.problem.train.rows) for _ in range(settings.ensemble_size)])
        return job.by_member(places).fit(job.wrap(job.network("ensemble")))
    others = [job.member(index) for index in range(1, job.settings.ensemble_size)]
    return job.combine([job.plain(), *(other.fit(other.wrap(other.network())) for other in others)])
