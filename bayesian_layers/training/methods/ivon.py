"""IVON (Shen et al., 2024)."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.held_out import held_out, labelled
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.loop.best_epoch import Validator
from bayesian_layers.training.loop.optimizers import Schedule
from bayesian_layers.training.methods import register

# The peak rate and the optimizer's options. Logits must grow large, and standardised targets need not.
_SETTINGS: dict[str, tuple[float, dict[str, Any]]] = {
    "classification": (0.4, {"temperature": 0.5}),
    "regression": (0.06, {"temperature": 0.1, "prior_gain": 1.0}),
}


def _defaults(planner: Planner) -> None:
    rate, options = _SETTINGS[planner.dataset.task]
    if planner.options.architecture == "wrn":
        options = options | {"beta_2": 1 - 1 / max(planner.plan.steps / 8, 100), "temperature": 0.01}
    reason = f"These suit IVON for {planner.dataset.task}. Its prior takes the place of weight decay."
    planner.choose(reason, learning_rate=rate, weight_decay=0.0, l2=0.0)
    planner.choose_own(reason, **options)


@register("ivon", models=("mlp", "lenet", "wrn"), any_likelihood=True, defaults=_defaults)
def ivon(job: Job) -> BayesianModel:
    """The plain network under the IVON optimizer."""
    rows = job.dataset.train.rows
    optimizer = inference.IVON(Schedule(job.plan), num_examples=rows, seed=job.seed, **job.plan.own)
    model = job.fit(job.wrap(job.network()), optimizer, validator=_PosteriorValidator(job, optimizer))
    return optimizer.posterior(model)


class _PosteriorValidator(Validator):
    """Scores the posterior. Keras's own validation would score the one network that the model holds."""

    def __init__(self, job: Job, optimizer: inference.IVON) -> None:
        self._job, self._optimizer = job, optimizer
        self._scored: BayesianModel | None = None  # One model for all epochs, so that it is traced once.

    def variables(self, model: Any) -> Sequence[keras.Variable]:
        return [*model.weights, *self._optimizer.variables]

    def losses(self, model: Any, logs: dict[str, Any]) -> np.ndarray:
        posterior = self._optimizer.posterior(model)
        if self._scored is None:
            self._scored = posterior
            posterior.samples = min(posterior.samples, self._job.plan.validation_samples)
        self._scored.set_weights(posterior.get_weights())
        rows = labelled(self._scored, self._job.batches("validation"), None)
        return np.array([held_out(self._scored, rows).nll()])
