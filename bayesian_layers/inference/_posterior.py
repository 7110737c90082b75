"""What the algorithms share: checking the model that they are given, and building the one they return."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.replicas import scope_of
from bayesian_layers._inputs.sources import Data
from bayesian_layers.inference._networks import WeightSamples, WithLogOutputs, WithOwnNoise
from bayesian_layers.inference._prior import WeightPrior
from bayesian_layers.layers import DeepEnsemble, MCDropout
from bayesian_layers.layers.base import PosteriorLayer, VariationalLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.likelihoods import Gaussian, Heteroscedastic, Likelihood
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import model_like, reader_of, require_one_output
from bayesian_layers.model.outputs import SINGLE

Samples = dict[int, np.ndarray]  # From a variable's `id` to its values, `[samples, ...]`.


def require_plain(network: keras.Layer) -> None:
    """Raises for a network that already has a posterior of another kind."""
    kinds = (VariationalLayer, PosteriorLayer, DeepEnsemble, MCDropout, WeightSamples)
    for layer in layers_of(network, keras.Layer):
        if isinstance(layer, kinds):
            raise ValueError(
                f"Expected a plain network, with one value for each weight. Received one with "
                f"{type(layer).__name__} '{layer.name}'. Use the stock Keras layer in its place."
            )


def as_bayesian(trained: keras.Model, likelihood: Any) -> BayesianModel:
    """The model that was trained; or a bare network with `likelihood`, by default its compiled loss's."""
    if isinstance(trained, BayesianModel):
        if likelihood is not None:
            raise ValueError("Expected no `likelihood` for a BayesianModel, which has its own.")
        return trained
    model = BayesianModel(trained, likelihood)
    if getattr(model.likelihood, "given_scale", 1) is None:
        raise ValueError(
            "A bare network's `fit` learns no noise. Pass the one that its loss stands for, as "
            "`likelihood=bl.likelihoods.Gaussian(scale)`, or train a BayesianModel."
        )
    return model


def training_data(model: BayesianModel, x: Any, y: Any, *, labelled: bool = True) -> Data:
    """Checked rows for a plain model, which is built on the way."""
    if not isinstance(model, BayesianModel):
        raise ValueError(
            f"Expected a BayesianModel. Received: {model!r}. Pass `bl.BayesianModel(network, likelihood)`."
        )
    require_plain(model.network)
    require_one_output(model, "a sampler or a Laplace approximation")
    data = reader_of(model).read(x, y, labelled=labelled).rereadable()
    if data.may_be_endless():
        raise ValueError("Expected arrays or a finite `tf.data.Dataset`, which can be read more than once.")
    return data


@contextlib.contextmanager
def in_units_of(model: BayesianModel, data: Data, prior: WeightPrior) -> Iterator[None]:
    """Within this, a new model has the scaling that a first `fit` would give it. A posterior copies that."""
    units = model._units
    if not units.are_open:
        units.require_unblurred(data)
        yield
        return
    inherited = units.as_arrays()
    try:
        units.learn(data, may_scale=not prior.is_in_users_units)
        yield
    finally:
        units.set_arrays(inherited)
        units.are_open = True


def members_of(model: BayesianModel) -> tuple[BayesianModel, list[keras.Layer]]:
    """A model of a deep ensemble's first network, and all its networks. Any other model is its own member."""
    networks = list(networks_of(getattr(model, "network", model)))
    if len(networks) == 1:
        return model, networks
    first = networks[0]
    for other in networks:
        if not other.built or [w.shape for w in other.weights] != [w.shape for w in first.weights]:
            raise ValueError("Expected an ensemble of trained networks that all have one architecture.")
        if not all(map(np.array_equal, first.non_trainable_weights, other.non_trainable_weights)):
            raise ValueError(
                "Expected members that differ only in trainable weights. Received ones whose frozen weights "
                "or batch-normalisation statistics differ. Pass one trained network."
            )
    return model_like(model, first, model.likelihood), networks


def learned_noise(model: BayesianModel) -> keras.Variable | None:
    """The variable behind a Gaussian likelihood's noise, unless the noise was given."""
    likelihood = model.likelihood
    return (
        likelihood.raw_noise if isinstance(likelihood, Gaussian) and likelihood.given_scale is None else None
    )


def with_own_noise(model: BayesianModel) -> tuple[keras.Layer, Likelihood]:
    """A network and a new likelihood that predict as `model` does, with any learned noise in the network."""
    require_one_output(model, "a sampler or an ensemble of hyperparameters")
    source = model.likelihood
    if learned_noise(model) is not None:
        likelihood = Heteroscedastic(**source.get_scaling(), ignore_nan=source.ignore_nan)
        return WithOwnNoise(model.network, source), likelihood
    likelihood = type(source).from_config(source.get_config())
    if source.weights:
        likelihood.build_from_config(source.get_build_config())
        likelihood.set_weights(source.get_weights())
    if returns := model._outputs.returns.get(SINGLE):
        return WithLogOutputs(model.network, type(source)(), returns), likelihood
    return model.network, likelihood


def posterior_from(
    model: BayesianModel, samples: Samples, kind: type[WeightSamples] = WeightSamples, **options: Any
) -> BayesianModel:
    """The model that averages over `samples`. A weight that they leave out keeps its present value."""
    with scope_of(model):
        network, likelihood = with_own_noise(model)
        stacks = [samples.get(id(weight), np.asarray(weight.numpy())[None]) for weight in network.weights]
        if not all(np.isfinite(stack).all() for stack in stacks):
            raise ValueError("Expected finite weights, but the run diverged. Lower the learning rate.")
        stacks = [stack[:1] if (stack == stack[0]).all() else stack for stack in stacks]
        shapes, dtypes = [stack.shape for stack in stacks], [weight.dtype for weight in network.weights]
        stored = kind(network, shapes=shapes, dtypes=dtypes, **options)
        for variable, stack in zip(stored.stacks, stacks, strict=True):
            variable.assign(stack)
        return model_like(model, stored, likelihood)
