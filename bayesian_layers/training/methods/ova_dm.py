"""One-vs-all classifiers on the distances to each class's centre (Padhy et al., 2020)."""

from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS


def _defaults(planner: Planner) -> None:
    if planner.is_mlp:
        planner.choose(
            "The scores are sharp only if the centres lie far apart, which a slow head or a decay prevents.",
            head_rate=10.0,
            weight_decay=planner.plan.weight_decay / 10,
        )


@METHODS.register("ova-dm", tasks=("classification",), defaults=_defaults)
def one_vs_all_distance(job: Job) -> BayesianModel:
    return job.fit(job.wrap(job.network("ova-dm"), "one-vs-all-distance"))
