"""What the methods that are a choice of layers share."""

from bayesian_layers import models, variational
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.loop.fit import posterior_rows

_DIVERSITY = {"weights": variational.WeightDiversity, "functions": variational.FunctionDiversity}


def train_own_layers(job: Job) -> BayesianModel:
    """Trains the architecture with the layers of the factory that has the method's name."""
    kind, weight = job.options.diversity, job.options.diversity_weight
    penalties = [_DIVERSITY[kind](weight or _DIVERSITY[kind].weight)] if kind else []
    return job.fit(job.wrap(job.network(job.method)), penalties=penalties)


def train_with_dropout(job: Job, without: str) -> BayesianModel:
    """BERT trains with dropout under every method, so there the model of the method `without` is reused."""
    if not job.fine_tunes:
        return train_own_layers(job)
    trained = job.plain(without)
    model = job.wrap(models.convert(trained.network, "mc-dropout").network, trained.likelihood)
    if (rows := posterior_rows(model, job.dataset, job.plan)) is not None:
        model.fit_posterior(rows)
    return model


def anneal_kl(planner: Planner) -> None:
    if not planner.options.recipe:
        planner.choose("At full weight from the start, the KL stops units from learning.", kl_annealing=0.8)
