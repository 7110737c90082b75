"""LoRA ensembles (Halbheer et al., 2024)."""

from bayesian_layers import models
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS

_RANK, _RATE = 16, 3e-3
_SPREAD = 1.5  # Members that start at a trained network have little left to learn, so they start far apart.


def _defaults(planner: Planner) -> None:
    if planner.dataset.pretrained:
        reason = "Few weights move, so they take longer steps than a whole network's would."
        planner.choose(reason, learning_rate=_RATE, head_rate=1.0)


@METHODS.register("lora-ensemble", any_likelihood=True, fine_tunes_backbone=True, defaults=_defaults)
def lora_ensemble(job: Job) -> BayesianModel:
    """Members that adapt a frozen network: the pretrained one, or else a plain one trained on this data."""
    if job.fine_tunes:
        return job.fit(job.wrap(job.network("lora-ensemble", rank=_RANK)))
    plain, members = job.plain(), job.options.ensemble_size
    job.reseed()
    converted = models.convert(
        plain.network, "lora-ensemble", logits=False, rank=_RANK, ensemble_size=members, factor_spread=_SPREAD
    )
    return job.fit(job.wrap(converted.network))
