"""IVON (Shen et al., 2024)."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.best_epoch import Validator
from bayesian_layers.model.held_out import held_out, labelled
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.loop.optimizers import Schedule
from bayesian_layers.training.methods import METHODS

_DECAY_PER_PRECISION = 520.0  # AdamW's decay, times the rows, that a N(0, 1) prior matches.
_WIDEST_PRIOR = 3.0
_GAIN_ON_ONE_ROW, _GAINS = 4.2, (1.15, 2.0)
_CLEAR = 0.1  # A table that needs less regularisation keeps the optimizer's own prior.


def _defaults(planner: Planner) -> None:
    if planner.dataset.task == "classification" and planner.strength is not None:
        precision = planner.plan.weight_decay * planner.dataset.train.rows / _DECAY_PER_PRECISION
        reason = "The prior is as strong as the weight decay that suits this table."
        planner.choose_own(reason, prior_scale=round(min(precision**-0.5, _WIDEST_PRIOR), 2))
    elif planner.plan.likelihood == "gaussian" and (planner.strength or 0.0) > _CLEAR:
        gain = np.clip(_GAIN_ON_ONE_ROW * planner.dataset.train.rows**-0.25, *_GAINS)
        reason = "A wider prior overfits a small, noisy table, and a narrower one may predict a constant."
        planner.choose_own(reason, prior_gain=round(float(gain), 2))
    reason = "IVON's rate is like SGD's, and its prior takes the place of weight decay."
    planner.choose(reason, learning_rate=0.3, weight_decay=0.0, l2=0.0)


@METHODS.register("ivon", models=("mlp", "lenet", "wrn"), any_likelihood=True, defaults=_defaults)
def ivon(job: Job) -> BayesianModel:
    """The plain network under the IVON optimizer."""
    rows = job.dataset.train.rows
    optimizer = inference.IVON(Schedule(job.plan), num_examples=rows, seed=job.seed, **job.plan.own)
    model = job.fit(job.wrap(job.network()), optimizer, validator=_PosteriorValidator(job, optimizer))
    return optimizer.posterior(model)


class _PosteriorValidator(Validator):
    """Scores the posterior. Keras's own validation would score only its means."""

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
