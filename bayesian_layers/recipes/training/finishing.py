"""What is fitted after the weights: a GP head's posterior, and a regression's noise."""

import tensorflow as tf

from bayesian_layers import inference
from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers.base import PosteriorLayer
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.training.setup import TrainingSetup, ordered_batches

_NOISE_ROWS, _NOISE_BATCH = 20_000, 250


def posterior_rows(setup: TrainingSetup, model: BayesianModel) -> tf.data.Dataset | None:
    """The training rows for `fit_posterior`, or None if the model has no GP head."""
    if not layers_of(model, PosteriorLayer):
        return None
    return ordered_batches(setup, setup.problem.train, static=setup.settings.strategy == "tpu")


def without_optimizer(trained: BayesianModel) -> BayesianModel:
    """The same network, likelihood and stages, ready to save: a plan's optimiser cannot be."""
    model = type(trained)(trained.network, trained.likelihood, samples=trained.samples, seed=trained.seed)
    for stage in trained.stages:
        model.attach(stage)
    return model


def fit_held_out_noise(setup: TrainingSetup, model: BayesianModel) -> None:
    """Fits a regression's shared noise to the validation rows. Other likelihoods are left as they are."""
    if not setup.learns_one_noise:
        return
    inference.refit_noise(
        model, setup.problem.validation.dataset(_NOISE_BATCH).take(_NOISE_ROWS // _NOISE_BATCH)
    )
    if (rows := posterior_rows(setup, model)) is not None:  # A GP's posterior depends on the noise.
        model.fit_posterior(rows)
