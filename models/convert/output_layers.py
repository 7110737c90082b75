"""Finds where each output of a trained model ends: its head, and any softmax or sigmoid after that."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import keras
import numpy as np

from bayesian_layers.models.convert.dry_run import NotReached
from bayesian_layers.models.convert.graph import routes
from bayesian_layers.models.convert.inventory import Survey
from bayesian_layers.models.convert.layer_state import has_graph, is_block

ELEMENTWISE = (keras.layers.Activation, keras.layers.Softmax, keras.layers.Identity)
_SQUASHES = (keras.activations.softmax, keras.activations.sigmoid, keras.activations.log_softmax)


class End(NamedTuple):
    """One output.

    Attributes:
        route: the steps that it depends on, in order.
        head: the last of them that is more than an activation.
        squash: the step whose softmax or sigmoid is to be removed, if there is one.
        squashed_in_code: whether it was to give logits, but a block's own code gives probabilities.
    """

    name: str
    route: list[keras.Operation]
    head: keras.Operation | None
    squash: keras.Operation | None
    squashed_in_code: bool


def ends_of(model: keras.Model, logits: bool | Iterable[str], survey: Survey) -> list[End]:
    """`logits` says which outputs are to give logits: all, none, or those named."""
    found = routes(model, survey.opened) if has_graph(model) else _routes_in_code(model, survey)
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
        in_code = name in chosen and is_block(last) and _gives_probabilities(last, survey)
        ends.append(End(name, route, _last_but(route, ELEMENTWISE), squash, in_code))
    for end in ends:
        for other in ends:
            if end.squash is not None and end.squash in other.route and end.squash is not other.squash:
                raise ValueError(
                    f"Expected the probabilities of the output {end.name!r} to be used nowhere else, so that "
                    f"it can give logits; {other.name!r} depends on them. Make its logits an output of the "
                    "model, or leave it out of `logits`."
                )
    return ends


def _routes_in_code(model: keras.Model, survey: Survey) -> list[tuple[str, list[keras.Operation]]]:
    """`routes` for a subclassed model. Only the order of its calls is known, not what each output reads.

    So a layer that gives one output is left off the others' routes. If they do read it, the trial shows it.
    """
    outputs = survey.trial(model).outputs
    found = [survey.opened(model, place) for place in range(len(keras.tree.flatten(outputs)))]
    lasts = [route[-1] for route in found]
    is_keyed = isinstance(outputs, Mapping)
    names = [path[0] for path, _ in keras.tree.flatten_with_path(outputs)] if is_keyed else None
    return [
        (name, [step for step in route[:-1] if step not in lasts] + route[-1:])
        for name, route in zip(names or [last.name for last in lasts], found, strict=True)
    ]


def _gives_probabilities(block: keras.Layer, survey: Survey) -> bool:
    try:
        outputs = [np.asarray(one, np.float32) for one in keras.tree.flatten(survey.trial(block).outputs)]
    except NotReached:
        return False
    return any(one.ndim > 1 and one.min() >= 0 and np.allclose(one.sum(-1), 1, atol=1e-2) for one in outputs)


def _squashes(step: keras.Operation | None) -> bool:
    """A recurrent layer's activation is inside its loop, where it cannot be taken away."""
    ends_in_one = getattr(step, "activation", None) in _SQUASHES and not isinstance(step, keras.layers.RNN)
    return ends_in_one or isinstance(step, keras.layers.Softmax)


def _last_but(route: list[keras.Operation], kinds: type | tuple[type, ...]) -> keras.Operation | None:
    return next((step for step in reversed(route) if not isinstance(step, kinds)), None)
