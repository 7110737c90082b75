"""The methods that are a choice of layers, and the deep ensemble."""

import numpy as np

from bayesian_layers import models, priors, variational
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.training.finishing import posterior_rows
from bayesian_layers.recipes.training.input_noise import noise_scales
from bayesian_layers.recipes.training.small_tables import is_small_table

_DIVERSITY = {"weights": variational.WeightDiversity, "functions": variational.FunctionDiversity}
_TIED_SCALE = 0.07
_WITHOUT_DROPOUT = {"mc-dropout": "deterministic", "mcd-gp": "sngp"}


def from_layers(job: Job) -> BayesianModel:
    """Trains the architecture with the layers of the factory that has the method's name."""
    if job.pretrained and job.method in _WITHOUT_DROPOUT:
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


@register("batch-ensemble", any_likelihood=True)
@register("rank1", any_likelihood=True)
def shared_kernels(job: Job) -> BayesianModel:
    return from_layers(job.with_plan(input_noise=noise_scales(job.problem)))


def _annealed(job: Job) -> Job:
    """Anneals the KL term. At full weight from the start, its noise stops units from learning."""
    return job if job.settings.recipe else job.with_plan(kl_annealing=0.8)


@register("rank1-cauchy", any_likelihood=True)
def rank1_cauchy(job: Job) -> BayesianModel:
    return shared_kernels(_annealed(job))


@register("mfvi", any_likelihood=True)
def mean_field(job: Job) -> BayesianModel:
    """On a small table the prior is centred on the means, which the table's weight decay holds instead.

    The weights far outnumber the rows there, and a prior centred on zero turns most of them into noise.
    """
    if job.settings.architecture == "mlp" and is_small_table(job.problem):
        job = job.with_plan(method_options={"layer_options": {"prior": priors.Tied(_TIED_SCALE)}})
    return from_layers(_annealed(job))


@register("ensemble", any_likelihood=True)
def ensemble(job: Job) -> BayesianModel:
    """Plain networks, each from its own start and in its own data order (Lakshminarayanan et al., 2017).

    On a table the members are one network, and so train side by side.
    """
    settings = job.settings
    if job.problem.is_table and settings.architecture == "mlp" and settings.strategy == "default":
        job, random = job.with_plan(input_noise=noise_scales(job.problem)), np.random.default_rng(job.seed)
        places = np.stack([random.permutation(job.problem.train.rows) for _ in range(settings.ensemble_size)])
        return job.by_member(places).fit(job.wrap(job.network("ensemble")))
    others = [job.member(index) for index in range(1, job.settings.ensemble_size)]
    return job.combine([job.plain(), *(other.fit(other.wrap(other.network())) for other in others)])
