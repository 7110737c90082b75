"""Finds where each output of a trained model ends: its head, and any softmax or sigmoid after that."""

from collections.abc import Iterable
from typing import NamedTuple

import keras

from bayesian_layers.models.convert_graph import routes

ELEMENTWISE = (keras.layers.Activation, keras.layers.Softmax, keras.layers.Identity)
_SQUASHES = (keras.activations.softmax, keras.activations.sigmoid, keras.activations.log_softmax)


class End(NamedTuple):
    """One output.

    Attributes:
        route: the steps that it depends on, in order.
        head: the last of them that is more than an activation.
        squash: the step whose softmax or sigmoid is to be removed, if there is one.
    """

    name: str
    route: list[keras.Operation]
    head: keras.Operation | None
    squash: keras.Operation | None


def ends_of(model: keras.Model, logits: bool | Iterable[str]) -> list[End]:
    """`logits` says which outputs are to give logits: all, none, or those named."""
    found = routes(model)
    names = [name for name, _ in found]
    if isinstance(logits, Iterable):
        chosen = [logits] if isinstance(logits, str) else list(logits)
    else:
        chosen = names if logits else []
    if not set(chosen) <= set(names):
        raise ValueError(f"Expected `logits` to be True, False or some of the outputs {names}; got {chosen}.")
    ends = []
    for name, route in found:
        last = _last_but(route, keras.layers.Identity)
        squash = last if name in chosen and _squashes(last) else None
        ends.append(End(name, route, _last_but(route, ELEMENTWISE), squash))
    for end in ends:
        for other in ends:
            if end.squash is not None and end.squash in other.route and end.squash is not other.squash:
                raise ValueError(
                    f"Expected the probabilities of the output {end.name!r} to be used nowhere else, so that "
                    f"it can give logits; {other.name!r} depends on them. Make its logits an output of the "
                    "model, or leave it out of `logits`."
                )
    return ends


def _squashes(step: keras.Operation | None) -> bool:
    """A recurrent layer's activation is inside its loop, where it cannot be taken away."""
    ends_in_one = getattr(step, "activation", None) in _SQUASHES and not isinstance(step, keras.layers.RNN)
    return ends_in_one or isinstance(step, keras.layers.Softmax)


def _last_but(route: list[keras.Operation], kinds: type | tuple[type, ...]) -> keras.Operation | None:
    return next((step for step in reversed(route) if not isinstance(step, kinds)), None)
