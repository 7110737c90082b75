"""Mean-field variational inference, with Flipout layers (Wen et al., 2018)."""

from bayesian_layers import priors
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._layers import anneal_kl, train_own_layers
from bayesian_layers.training.probes import is_small_table

_TIED_SCALE = 0.07


def _defaults(planner: Planner) -> None:
    anneal_kl(planner)
    if planner.is_mlp and is_small_table(planner.dataset):
        planner.choose(
            "The weights far outnumber the rows, and a prior centred on zero would turn most into noise.",
            factory_options={"layer_options": {"prior": priors.Tied(_TIED_SCALE)}},
        )


@METHODS.register("mfvi", any_likelihood=True, defaults=_defaults)
def mfvi(job: Job) -> BayesianModel:
    return train_own_layers(job)
