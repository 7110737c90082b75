"""The constants of preprocessing, from the training rows alone."""

from typing import Any

import numpy as np

from bayesian_layers.experiments.data.read_options import ReadOptions
from bayesian_layers.experiments.data.schema import Schema
from bayesian_layers.recipes.splits import Split
from bayesian_layers.tabular.moments import encoder_arguments, moments

_PIXELS = 10_000_000  # Plenty for a mean and a standard deviation.


def learn_statistics(schema: Schema, train: Split, options: ReadOptions) -> dict[str, Any]:
    """Arguments of `TableEncoder` for a table, and of `keras.layers.Rescaling` for arrays and images."""
    if schema.kind == "text":
        return {}
    if schema.kind == "table":
        return encoder_arguments(schema, train.arrays()[0], options.note)
    pixels = schema.kind == "image" or schema.pixel_max is not None
    x = np.asarray(train.arrays(max(1, _PIXELS // int(np.prod(schema.shape))) if pixels else None)[0])
    # Pixels share a scale: one that is almost always dark would otherwise be blown up when it is not.
    mean, scale = moments(x.reshape(-1, 1 if pixels and schema.kind != "image" else schema.shape[-1]))
    return {"scale": (1 / scale).tolist(), "offset": (-mean / scale).tolist()}
