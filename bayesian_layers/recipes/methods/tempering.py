"""The prior and the temperature of a posterior over an MLP's weights, chosen from its table."""

from typing import NamedTuple

from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.training.small_tables import need_for_regularization

_LEAST_NEED = 0.06
_GAIN_FOR_NUMBERS, _GAIN_FOR_CLASSES = 0.7, 1.4


class Tempering(NamedTuple):
    """The arguments of the samplers that have these names."""

    prior_gain: float | None = None
    temperature: float = 1.0


def tempering(job: Job) -> Tempering:
    """The samplers' own defaults, or for a small table a prior that is as tight as the table needs.

    Numbers learn their noise, and are sampled at temperature 1. A softmax cannot learn that labels are free
    of noise, and its posterior is then too unsure (Aitchison, 2021; Kapoor et al., 2022). So clean labels
    get a wide prior and a low temperature. The powers were chosen on digits.
    """
    need = need_for_regularization(job.problem) if job.settings.architecture == "mlp" else None
    if need is None:
        return Tempering()
    need = round(max(need, _LEAST_NEED), 2)  # So that all workers agree.
    if job.problem.task == "regression":
        return Tempering(_GAIN_FOR_NUMBERS / need**0.5)
    temperature = need**1.6
    return Tempering(_GAIN_FOR_CLASSES / temperature ** (1 / 3), temperature)
