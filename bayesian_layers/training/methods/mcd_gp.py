"""SNGP with Monte Carlo dropout."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._gp_head import gp_head_defaults, with_mean_field_factor
from bayesian_layers.training.methods._layers import train_with_dropout


def _defaults(planner: Planner) -> None:
    gp_head_defaults(planner)
    if planner.is_mlp and planner.dataset.form == "raw":
        planner.choose_own(
            "Averaging over dropout softens an MLP's class probabilities already.",
            least_mean_field_factor=planner.plan.own["least_mean_field_factor"] / 4,
        )


@METHODS.register("mcd-gp", ood_score="dempster_shafer", any_likelihood=True, defaults=_defaults)
def mcd_gp(job: Job) -> BayesianModel:
    return with_mean_field_factor(job, train_with_dropout(job, without="sngp"))
