"""Writes a model's predictor to a file, with one module for each format."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bayesian_layers._draws.hoisting import Runner


class NotPortable(ValueError):
    """A model that a format cannot hold. The message gives the reason, and the nearest thing that works."""


class Servable(NamedTuple):
    """What `predict` computes for one seed, as functions of tensors that write no variable.

    Attributes:
        spec: the inputs, as named `TensorSpec`s.
        serve: from the inputs, what `prepare` returned or None, and a `Runner`, to the outputs by name.
        prepare: computes what serves every request, such as the drawn kernels; None if nothing does.
        drawn_bytes: the size of every draw's kernels, factors and masks.
    """

    spec: Any
    serve: Callable[[Any, Any, Runner], Any]
    prepare: Callable[[], Any] | None
    drawn_bytes: int
