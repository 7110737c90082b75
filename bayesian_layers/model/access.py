"""The parts of a `BayesianModel` that the rest of the package may use, though users may not."""

from typing import Any

import tensorflow as tf

from bayesian_layers._inputs.reader import Reader
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.model.bayesian_model import OWN_SEED, BayesianModel
from bayesian_layers.model.outputs import SINGLE


def require_model(model: Any) -> None:
    if not isinstance(model, BayesianModel):
        raise ValueError(
            f"Expected a BayesianModel; got {type(model).__name__}. Wrap a plain Keras model first, as in "
            '`bl.BayesianModel(network, "categorical")`; it needs no training.'
        )


def reader_of(model: BayesianModel) -> Reader:
    require_model(model)
    return model._reader


def require_fitted(model: BayesianModel) -> None:
    """Raises for a GP posterior that is missing or stale."""
    model._require_fitted()


def features_of(model: BayesianModel, inputs: Any, samples: int | None = None) -> list[tf.Tensor]:
    """Each network's features of one checked batch, `[rows, width]`, averaged over the draws."""
    model._require_fitted()
    return model._answering("features", samples, OWN_SEED)(inputs)


def prepare_steps(model: BayesianModel, x: Any, y: Any) -> None:
    """Creates the variables of `train_step` and `test_step`, so that they can be lowered without a run."""
    model._prepare_steps(model._reader.read(x, y).first)


def output_name(model: BayesianModel, output: str | None) -> str:
    """The name of the output that a user has asked for. Only a model with one may leave it unsaid."""
    require_model(model)
    if (output or SINGLE) not in model._outputs.likelihoods:
        names = [name or None for name in model._outputs.likelihoods]
        raise ValueError(f"Expected `output` to be one of {names}. Received: {output!r}")
    return output or SINGLE


def likelihoods_of(model: BayesianModel) -> dict[str, Likelihood]:
    require_model(model)
    return model._outputs.likelihoods


def require_one_output(model: BayesianModel, use: str) -> None:
    if SINGLE not in (names := likelihoods_of(model)):
        raise ValueError(f"Expected a model with one output for {use}. Received one with {list(names)}.")
