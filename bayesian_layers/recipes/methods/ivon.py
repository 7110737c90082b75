"""IVON (Shen et al., 2024)."""

import math
from typing import Any

import keras
import numpy as np

from bayesian_layers import inference
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.held_out import held_out, labelled
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.training.optimizers import Schedule
from bayesian_layers.recipes.training.stopping import State, assign, snapshot

# The peak rate and the optimizer's options. Logits must grow large, and standardised targets need not.
_SETTINGS: dict[str, tuple[float, dict[str, Any]]] = {
    "classification": (0.4, {"temperature": 0.5}),
    "regression": (0.06, {"temperature": 0.1, "prior_gain": 1.0}),
}
# A deep network learns slowly until the initial curvature is forgotten, so its memory is a share of the run.
# What is learnt is far lower, so the temperature falls too, or the draws would drown the weights.
_DEEP_MEMORY, _DEEP_TEMPERATURE = 1 / 8, 0.01


@register("ivon", models=("mlp", "lenet", "wrn"), any_likelihood=True)
def ivon(job: Job) -> BayesianModel:
    """The plain network under the IVON optimizer, whose prior takes the place of weight decay."""
    rate, options = _SETTINGS[job.problem.task]
    if job.settings.architecture == "wrn":
        memory = max(_DEEP_MEMORY * job.plan.steps, 100)
        options = options | {"beta_2": 1 - 1 / memory, "temperature": _DEEP_TEMPERATURE}
    job = job.with_plan(learning_rate=job.settings.learning_rate or rate, l2=0.0)
    optimizer = inference.IVON(
        Schedule(job.plan), num_examples=job.problem.train.rows, seed=job.seed, **options
    )
    model = job.wrap(job.network())
    validator = _KeepBestPosterior(job, optimizer) if job.plan.keep_best else None
    job.fit(model, optimizer, keep_best=False, validator=validator)
    return job.with_held_out_noise(optimizer.posterior(model))


class _KeepBestPosterior(keras.callbacks.Callback):
    """Ends training in the state whose posterior had the lowest validation NLL.

    `fit`'s own validation would score the one draw that the network holds.
    """

    def __init__(self, job: Job, optimizer: inference.IVON) -> None:
        super().__init__()
        self._job, self._optimizer = job, optimizer
        self._scored: BayesianModel | None = None  # One model for all epochs, so that it is traced once.
        self._lowest, self._best = math.inf, State()

    def _variables(self) -> list[keras.Variable]:
        return [*self.model.weights, *self._optimizer.variables]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        posterior = self._optimizer.posterior(self.model)
        if self._scored is None:
            self._scored = posterior
            posterior.samples = min(posterior.samples, self._job.plan.validation_samples)
        self._scored.set_weights(posterior.get_weights())
        logs["val_loss"] = held_out(
            self._scored, labelled(self._scored, self._job.dataset("validation"), None)
        ).nll()
        if logs["val_loss"] < self._lowest:
            self._lowest, self._best = logs["val_loss"], snapshot(self._variables())

    def on_train_end(self, logs: Any = None) -> None:
        if self._best:
            assign(self._variables(), self._best)

    def get_state(self) -> State:
        return {"lowest": np.asarray(self._lowest), **self._best}

    def set_state(self, state: State) -> None:
        self._lowest, self._best = float(state.pop("lowest")), state
