"""The parts of a `BayesianModel` that the rest of the package may use, though users may not."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesian_layers._inputs.batch import JoinedArrays
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.sources import Data
from bayesian_layers._progress import progress
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.model.bayesian_model import BayesianModel
from bayesian_layers.model.drawing import draws_made
from bayesian_layers.model.outputs import SINGLE
from bayesian_layers.model.stamps import Stamp
from bayesian_layers.predictive import Predictive, Stage


def require_model(model: Any) -> None:
    if not isinstance(model, BayesianModel):
        raise ValueError(
            f"Expected a BayesianModel; got {type(model).__name__}. Wrap a plain Keras model first, as in "
            '`bl.BayesianModel(network, "categorical")`; it needs no training.'
        )


def reader_of(model: BayesianModel) -> Reader:
    require_model(model)
    return model._reader


def require_fitted(model: BayesianModel, stages: Sequence[Stage] = ()) -> None:
    """Raises for a GP posterior, a noise or one of these `stages` that is missing or stale."""
    model._require_fitted(stages)


def learn_units(model: BayesianModel, data: Data) -> None:
    """Does what a first `fit` does about units, for a method that sets a new network's weights by itself."""
    model._units.learn(data)


def is_random(model: BayesianModel) -> bool:
    """Whether its answers depend on the seed."""
    return draws_made(model.network, 0, 1, model._request("draws").dropout) is not None


@progress("Predicting")
def central_interval(model: BayesianModel, x: Any, level: float, batch_size: int) -> tuple[Any, Any]:
    """`predictive(x).interval(level)` as arrays, computed within the compiled prediction."""
    request, results = model._request("summary")._replace(level=level), JoinedArrays()
    for outputs in model._answers(request, x, model._seed(), batch_size):
        if "lower" not in outputs:
            raise NotImplementedError("An interval needs a likelihood whose distribution has a CDF.")
        results.add({end: outputs[end] for end in ("lower", "upper")})
    return results.arrays()["lower"], results.arrays()["upper"]


def stamp_of(model: BayesianModel, output: str = SINGLE) -> Stamp:
    """The model's present state, for `Stage.stamp`."""
    return model._stamp(output)


def fix_seed(model: BayesianModel) -> None:
    """A threshold holds only for the draws that it is fitted on. An export's default seed is 0 too."""
    if model.seed is None:
        model.seed = 0


def model_like(
    model: BayesianModel, network: Any, likelihood: Any, *, same_inputs: bool = True
) -> BayesianModel:
    """A model of another network, with the options of `model` and all that it knows of its inputs."""
    result = BayesianModel(
        network, likelihood, samples=model.samples, seed=model.seed, mc_dropout=bool(model.mc_dropout)
    )
    result._units.are_open = model._units.are_open
    if same_inputs:
        result._reader.signature.set_state(model._reader.signature.get_state())
        result.schema = model.schema
    return result


def network_values(model: BayesianModel, returned: Any, output: str = SINGLE) -> tf.Tensor:
    """One of the outputs that the network `returned`, as its likelihood takes it; for classes, the logits."""
    return model._outputs.values(output, model._outputs.by_name(returned)[output])


def features_of(model: BayesianModel, inputs: Any, samples: int | None = None) -> list[tf.Tensor]:
    """Each network's features of one checked batch, `[rows, width]`, averaged over the draws."""
    model._require_fitted(with_noise=False)
    return model._answer(
        model._request("features")._replace(samples=samples or model.samples), inputs, model._seed()
    )


def served_predictive(
    model: BayesianModel, inputs: Any, name: str = SINGLE, *, with_hidden: bool = False
) -> tuple[Predictive, dict[int, tf.Tensor]]:
    """One checked batch's predictive, less any origin, with an export's seed; and its hidden layers if asked.

    The caller has called `require_fitted`.
    """
    found = model._answer(model._request("hidden" if with_hidden else "draws"), inputs, model.seed or 0)
    drawn, hidden = (model._predictor._measured(*found), found[1]) if with_hidden else (found, {})
    return model._predictor.predictives(drawn)[name], hidden


def served_summary(model: BayesianModel, inputs: Any) -> dict[str, tf.Tensor]:
    """What `predict` returns for one checked batch, on the terms of `served_predictive`."""
    return model._answer(model._request("summary"), inputs, model.seed or 0)


def rows_at_once(model: BayesianModel, inputs: Any) -> int:
    """How many rows like these fit in memory with all their draws."""
    return model._outputs.rows_at_once(inputs, model.samples)


def output_name(model: BayesianModel, output: str | None) -> str:
    """The name of the output that a user has asked for. Only a model with one may leave it unsaid."""
    require_model(model)
    if (output or SINGLE) not in model._outputs.likelihoods:
        names = [name or None for name in model._outputs.likelihoods]
        raise ValueError(f"Expected `output` to be one of {names}. Received: {output!r}")
    return output or SINGLE


def output_shape(model: BayesianModel, name: str = SINGLE) -> tf.TensorShape:
    """Of one of a built network's outputs, with the rows first."""
    return model._outputs.shapes[name]


def likelihoods_of(model: BayesianModel) -> dict[str, Likelihood]:
    require_model(model)
    return model._outputs.likelihoods


def require_one_output(model: BayesianModel, use: str) -> None:
    if SINGLE not in (names := likelihoods_of(model)):
        raise ValueError(f"Expected a model with one output for {use}. Received one with {list(names)}.")
