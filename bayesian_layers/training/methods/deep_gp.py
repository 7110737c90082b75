"""A deep Gaussian process (Salimbeni and Deisenroth, 2017)."""

import keras

from bayesian_layers import gp, kernels
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._gaussian_process import choose_faster_rate
from bayesian_layers.training.networks import flat_features

_FEW_ROWS, _STEPS, _BATCH_SIZE, _EPOCHS = 3000, 1500, 128, 10
_LEAST_KL_WEIGHT, _LOGIT_AMPLITUDE = 0.1, 3.0


def _defaults(planner: Planner) -> None:
    if planner.is_mlp:
        choose_faster_rate(planner)
        if planner.dataset.train.rows <= _FEW_ROWS and planner.strength is not None:
            _for_few_rows(planner, planner.strength)


def _for_few_rows(planner: Planner, strength: float) -> None:
    if not (planner.options.epochs or planner.options.batch_size):
        reason = "Much of a step's cost is in the posterior and not in the rows, so steps are few and large."
        planner.choose(reason, batch_size=_BATCH_SIZE)
        planner.fit_batch_to_rows()
        planner.train_for(reason, _STEPS, _EPOCHS)
    is_regression = planner.dataset.task == "regression"
    planner.choose_own(
        "On few rows the whole KL would turn the hidden layer off, so its weight follows the table's noise.",
        kl_weight=max(round(strength, 1), _LEAST_KL_WEIGHT),
        initial_scale=0.1,
        kernel=kernels.Matern()
        if is_regression
        else kernels.RBF(amplitude=_LOGIT_AMPLITUDE, per_input=False),
    )


@METHODS.register("deep-gp", ood_score="gp_variance", models=("mlp", "lenet", "wrn"), defaults=_defaults)
def deep_gp(job: Job) -> BayesianModel:
    """Two GP layers on the inputs, or in place of a convolutional network's head."""
    if job.options.architecture == "mlp":
        inputs, features = flat_features(job.dataset)
    else:
        body = job.network()
        inputs, features = body.input, body.get_layer("head").input
    stack = gp.deep_network(features, job.dataset.num_outputs, dtype="float32", **job.plan.own)
    return job.fit(job.wrap(keras.Model(inputs, stack.output)))
