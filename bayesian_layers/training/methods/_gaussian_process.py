"""What the exact, sparse and deep Gaussian processes share."""

from typing import Any

import keras

from bayesian_layers import gp, kernels
from bayesian_layers.data import Dataset
from bayesian_layers.gp.exact import require_small
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.defaults import Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.networks import flat_features
from bayesian_layers.training.probes import count_features

_MOST_SCALES = 32
_CLEAR_CLASSES = 0.2  # Below this strength of regularisation, classes hardly overlap.


def _few_rows(method: str, dataset: Dataset) -> None:
    require_small(dataset.train.rows)


EXACT: dict[str, Any] = {
    "ood_score": "gp_variance",
    "models": ("mlp",),
    "distributed": False,
    "fits_own_noise": True,
    "check": _few_rows,
}


def exact_gp(job: Job, kernel: kernels.Kernel) -> BayesianModel:
    inputs, features = flat_features(job.dataset)
    layer = gp.ExactGP(
        job.dataset.num_outputs, capacity=job.dataset.train.rows, kernel=kernel, seed=job.seed, name="head"
    )
    model = job.wrap(keras.Model(inputs, layer(features)))
    model.fit_posterior(job.batches("train"))
    return model


def has_clear_classes(planner: Planner) -> bool:
    """Whether a kernel with one length scale already tells the classes of a small table apart."""
    strength = planner.strength if planner.dataset.task == "classification" else None
    return strength is not None and strength < _CLEAR_CLASSES


def choose_length_scales(planner: Planner) -> None:
    if has_clear_classes(planner) and count_features(planner.dataset) > _MOST_SCALES:
        reason = "One length scale tells the classes apart, and one for each input would overfit."
        planner.choose_own(reason, scale_per_input=False)
    else:
        planner.choose_own("Inputs differ in how much they matter.", scale_per_input=True)


def choose_faster_rate(planner: Planner) -> None:
    reason = "Weights with an N(0, 1) prior are larger than a network's."
    planner.choose(reason, learning_rate=4 * planner.plan.learning_rate)
