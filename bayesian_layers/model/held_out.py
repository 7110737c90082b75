"""Rows that a model was not trained on, with its predictions for them."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from bayesian_layers._inputs.batch import Batch, pick, pieces, rows_in
from bayesian_layers._inputs.sources import Data
from bayesian_layers._progress import progress
from bayesian_layers.model.access import reader_of
from bayesian_layers.model.bayesian_model import BayesianModel
from bayesian_layers.model.gathered import HeldOut, gathered
from bayesian_layers.model.outputs import SINGLE
from bayesian_layers.predictive import Predictive


def require_end(x: Any) -> None:
    if isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("Expected a data set that ends; got an endless one. Remove `repeat()`.")


def input_batches(model: BayesianModel, x: Any, batch_size: int | None) -> Iterator[Any]:
    """Checked batches of inputs, from data that ends."""
    require_end(x)
    batches = reader_of(model).inputs(x, batch_size)
    return (piece for b in batches for piece in pieces(b, model._outputs.rows_at_once(b, model.samples)))


def labelled(model: BayesianModel, x: Any, y: Any, sample_weight: Any = None) -> Data:
    """Rows with targets, from data that ends."""
    require_end(x)
    return reader_of(model).read(x, y, sample_weight)


def predictive_of(model: BayesianModel, x: Any, name: str, batch_size: int | None = None) -> Predictive:
    return pick(model._outputs.arranged(model.predictive(x, batch_size=batch_size), "y"), name)


def batch_predictive(model: BayesianModel, inputs: Any, name: str = SINGLE) -> Predictive:
    """One output's predictive for one batch. Like a batch's targets, it is less any origin."""
    return predictive_of(model, inputs, name, int(rows_in(inputs))).without_origin()


def predicted(
    model: BayesianModel, data: Data, batch_size: int | None = None, name: str = SINGLE
) -> Iterator[tuple[Batch, Predictive]]:
    """Each batch of one output's targets, with its predictive."""
    for whole in data.batches(batch_size):
        for batch in pieces(whole, model._outputs.rows_at_once(whole.x, model.samples)):
            yield batch.for_output(name), batch_predictive(model, batch.x, name)


@progress("Predicting")
def held_out(model: BayesianModel, data: Data, batch_size: int | None = None, name: str = SINGLE) -> HeldOut:
    """The rows that have any weight, with one output's predictive; see `gathered`."""
    return gathered(predicted(model, data, batch_size, name))
