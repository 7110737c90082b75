"""Tools for a trained model that ends in a `RandomFeatureGaussianProcess`."""

import contextlib
import math
from typing import Any

import numpy as np
import scipy.optimize
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._compat.private import layers_of
from bayesian_layers._inputs.batch import join
from bayesian_layers._progress import progress
from bayesian_layers.layers.base import PosteriorLayer
from bayesian_layers.layers.gp_head import RandomFeatureGaussianProcess
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import model_like, require_fitted, require_model, require_one_output
from bayesian_layers.model.held_out import labelled


class _RawOutputs(Likelihood):
    """Makes a predictive's parameters the network's own outputs."""

    has_closed_form = True
    takes_logits = False


def _heads(model: BayesianModel) -> list[RandomFeatureGaussianProcess]:
    require_model(model)
    heads = layers_of(model.network, RandomFeatureGaussianProcess)
    if not heads or len(heads) < len(layers_of(model.network, PosteriorLayer)):
        raise ValueError(
            "Expected a network with a `RandomFeatureGaussianProcess` head, and no other layer that needs a "
            "pass over the data. Refit an exact GP with `model.fit_posterior` on all its rows."
        )
    return heads


@progress("Calibrating")
def fit_mean_field_factor(
    model: BayesianModel, x: Any, y: Any = None, *, bounds: tuple[float, float] = (0.01, 1000.0)
) -> float:
    """Calibrates an SNGP, by choosing the mean-field factor with the lowest NLL on held-out rows.

    The factor multiplies the head's variance by factor / (π/8), so it also works for sampled prediction and
    for regression. It is saved with the model, and training again resets it. Attached stages are ignored.

    Args:
        model: a trained `BayesianModel` that ends in a `RandomFeatureGaussianProcess`.
        x: validation inputs, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        bounds: the smallest and the largest factor allowed.

    Returns:
        The factor, which has been set on the head.
    """
    require_one_output(model, "`fit_mean_field_factor`")
    heads, likelihood = _heads(model), model.likelihood
    require_positive(bounds=min(bounds))
    given = heads[0].mean_field_factor
    closed_form = likelihood.has_closed_form and heads[0].prediction == "mean-field"
    batches = list(labelled(model, x, y).batches())
    raw_outputs = _RawOutputs()
    raw_outputs.takes_logits = likelihood.takes_logits
    raw = model_like(model, model.network, raw_outputs)
    raw.seed = model.seed or 0

    def tune(log_factor: float) -> None:
        for head in heads:
            head.log_tuning.assign(log_factor - math.log(head.mean_field_factor))

    def outputs(name: str) -> tf.Tensor:
        return tf.concat([getattr(part, name) for part in parts], 0)

    before = math.log(given) + float(heads[0].log_tuning.numpy())
    try:
        tune(0.0)
        predictives = [raw.predictive(batch.x) for batch in batches]
        parts = [predictive.parameters for predictive in predictives]
        if closed_form and parts[0].centres is not None:
            centres, variance, deviation = outputs("centres"), outputs("latent_variance"), None
        else:
            draws = outputs("draws")
            tune(-100.0)
            parts = [raw.predictive(batch.x).parameters for batch in batches]
            centres = outputs("draws")
            deviation = draws - centres
    finally:
        tune(before)
    targets, weight = join(
        [(b.y, b.masked_weight(p.mask)) for b, p in zip(batches, predictives, strict=True)]
    )

    def nll(log_factor: float) -> float:
        if deviation is None:
            parameters = likelihood.parameters(centres, math.exp(log_factor) * variance)
        else:
            parameters = likelihood.parameters(centres + math.exp(log_factor / 2) * deviation)
        return -float(tf.reduce_mean(likelihood.mixture_log_prob(parameters, targets, weight)))

    best = float(scipy.optimize.minimize_scalar(nll, bounds=np.log(bounds), options={"xatol": 1e-3}).x)
    tune(best)
    return math.exp(best)


def update_posterior(model: BayesianModel, x: Any, y: Any = None, *, sample_weight: Any = None) -> None:
    """Updates an SNGP's head with new rows, without the old rows and without training.

    The current posterior acts as the prior. The layers below the head do not change. The new rows' features
    are held in memory.

    Args:
        model: a trained `BayesianModel` that ends in a `RandomFeatureGaussianProcess`.
        x: the new inputs, as arrays or a data set.
        y: their targets. With them the predictions move too; without them only the variance falls.
        sample_weight: as in `fit`.
    """
    heads = _heads(model)
    require_fitted(model)
    with contextlib.ExitStack() as stack:
        for head in heads:
            stack.enter_context(head.updating())
        model.fit_posterior(x, y, sample_weight=sample_weight)
