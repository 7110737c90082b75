"""Writes a model's predictor to a file, with one module for each format."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf


class Servable(NamedTuple):
    """What `predict` computes for one seed, as functions of tensors that write no variable.

    Attributes:
        spec: the inputs, as named `TensorSpec`s.
        serve: from the inputs, and what `prepare` returned, to the outputs by name.
        prepare: computes what serves every request, such as the drawn kernels; None if nothing does.
    """

    spec: Any
    serve: Callable[[Any, Any], dict[str, tf.Tensor]]
    prepare: Callable[[], Any] | None
