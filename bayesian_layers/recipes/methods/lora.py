"""LoRA ensembles (Halbheer et al., 2024)."""

from bayesian_layers import models
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register

_RANK = 16
_RATE = 3e-3  # Few weights move, so they take longer steps than a whole network's would.
_SPREAD = 1.5  # Members that start at a trained network have little left to learn, so they start far apart.


@register("lora-ensemble", any_likelihood=True)
def lora_ensemble(job: Job) -> BayesianModel:
    """Members that adapt a frozen network: the pretrained one, or else a plain one trained on this data."""
    members = job.settings.ensemble_size
    if job.pretrained:
        job = job.with_plan(learning_rate=job.settings.learning_rate or _RATE, head_rate=1.0)
        return job.fit(job.wrap(job.network("lora-ensemble", rank=_RANK, ensemble_size=members)))
    plain = job.plain()
    job.reseed()
    converted = models.convert(
        plain.network, "lora-ensemble", logits=False, rank=_RANK, ensemble_size=members, factor_spread=_SPREAD
    )
    return job.fit(job.wrap(converted.network))
