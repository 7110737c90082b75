"""A network for a dataset's rows: its inputs, its preprocessing and its architecture."""

from typing import Any

import keras

from bayesian_layers import models
from bayesian_layers.data import Dataset
from bayesian_layers.models.backbones.heads import Precomputed
from bayesian_layers.models.networks.wide_resnet import build_wide_resnet
from bayesian_layers.tabular.encoder import TableEncoder, table_inputs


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


def flat_features(dataset: Dataset) -> tuple[Any, keras.KerasTensor]:
    """Fresh inputs and their preprocessed, flat features, for a method with a network of its own."""
    inputs = new_inputs(dataset)
    features = preprocess(dataset, inputs)
    return inputs, features if len(features.shape) == 2 else keras.layers.Flatten()(features)


def build_network(
    dataset: Dataset, model: str, outputs: int, layers: models.LayerFactory, **options: Any
) -> keras.Model:
    """The architecture that `model` names, such as `wrn-28-10`, from the rows to the head."""
    architecture, *sizes = model.split("-")
    builder: Any = {"mlp": models.mlp, "lenet": models.lenet, "wrn": build_wide_resnet}[architecture]
    shape = dict(zip(("width", "depth"), map(int, reversed(sizes)), strict=False))
    inputs = new_inputs(dataset)
    body = builder(preprocess(dataset, inputs), outputs, method=layers, **shape, **options)
    return keras.Model(inputs, body.output, name=body.name)
