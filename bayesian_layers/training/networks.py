"""A network for a dataset's rows: its inputs, its preprocessing and its architecture."""

from typing import Any

import keras

from bayesian_layers import models
from bayesian_layers.data import Dataset
from bayesian_layers.likelihoods.positive import LogLinked
from bayesian_layers.models.backbones.heads import Precomputed
from bayesian_layers.models.networks.wide_resnet import build_wide_resnet
from bayesian_layers.tabular.encoder import TableEncoder, table_inputs
from bayesian_layers.tabular.exposure import ExposureOffset


def new_inputs(dataset: Dataset) -> Any:
    """A fresh `keras.Input`, or a dict of them, that matches the rows."""
    schema = dataset.schema
    if dataset.form == "features":
        return Precomputed(len(dataset.statistics["offset"])).new_input()
    if dataset.kind == "table":
        return table_inputs(len(schema.named("number", "date")), len(schema.named("category")))
    return keras.Input(schema.shape, dtype="float32", name="image" if dataset.kind == "image" else "x")


def preprocess(dataset: Dataset, inputs: Any) -> Any:
    """Applies a fresh, weightless preprocessing layer."""
    if dataset.kind == "table":
        return TableEncoder(**dataset.statistics)(inputs)
    return keras.layers.Rescaling(**dataset.statistics, dtype="float32")(inputs)


def offset_by_exposure(dataset: Dataset, likelihood: Any, outputs: Any, inputs: Any) -> Any:
    """A head's outputs, in proportion to the dataset's exposure if it has one. `inputs` may be the codes."""
    if not (name := dataset.schema.exposure):
        return outputs
    assert isinstance(likelihood, LogLinked)  # `suitability.py` has refused any other.
    column = dataset.schema.named("number", "date").index(name)
    offsets = likelihood.offsets(dataset.num_outputs).tolist()
    layer = ExposureOffset(column=column, typical=dataset.statistics["mean"][column], offsets=offsets)
    return layer([outputs, inputs["numbers"] if isinstance(inputs, dict) else inputs])


def flat_features(dataset: Dataset) -> tuple[Any, keras.KerasTensor]:
    """Fresh inputs and their preprocessed, flat features, for a method with a network of its own."""
    inputs = new_inputs(dataset)
    features = preprocess(dataset, inputs)
    return inputs, features if len(features.shape) == 2 else keras.layers.Flatten()(features)


def build_network(
    dataset: Dataset, model: str, likelihood: Any, layers: models.LayerFactory, **options: Any
) -> keras.Model:
    """The architecture that `model` names, such as `wrn-28-10`, from the rows to the head."""
    architecture, *sizes = model.split("-")
    builder: Any = {"mlp": models.mlp, "lenet": models.lenet, "wrn": build_wide_resnet}[architecture]
    shape = dict(zip(("width", "depth"), map(int, reversed(sizes)), strict=False))
    inputs, outputs = new_inputs(dataset), likelihood.units(dataset.num_outputs)
    body = builder(preprocess(dataset, inputs), outputs, method=layers, **shape, **options)
    return keras.Model(inputs, offset_by_exposure(dataset, likelihood, body.output, inputs), name=body.name)
