"""Finds where each output of a trained model ends: its head, and any softmax or sigmoid after that."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import keras
import numpy as np

from bayesian_layers.model.losses import KerasLoss
from bayesian_layers.models.convert.dry_run import NotConvertible
from bayesian_layers.models.convert.graph import steps_by_output
from bayesian_layers.models.convert.inventory import Inventory
from bayesian_layers.models.convert.layer_state import has_graph, is_block

ELEMENTWISE = (keras.layers.Activation, keras.layers.Softmax, keras.layers.Identity)
_PROBABILITY_ACTIVATIONS = (
    keras.activations.softmax,
    keras.activations.sigmoid,
    keras.activations.log_softmax,
)


class ModelOutput(NamedTuple):
    """One output.

    Attributes:
        steps: the steps that it depends on, in order.
        head: the last of them that is more than an activation.
        activation_layer: the step whose softmax or sigmoid is to be removed, if there is one.
        activates_in_code: whether it was to give logits, but a block's own code gives probabilities.
    """

    name: str
    steps: list[keras.Operation]
    head: keras.Operation | None
    activation_layer: keras.Operation | None
    activates_in_code: bool


def outputs_of(
    model: keras.Model, logits: bool | Iterable[str] | None, inventory: Inventory
) -> list[ModelOutput]:
    """`logits` says which outputs are to give logits: all, none, or those named. None asks the loss."""
    found = steps_by_output(model, inventory.opened) if has_graph(model) else _steps_in_code(model, inventory)
    names = [name for name, _ in found]
    if logits is None:
        chosen = _not_trained_as_values(model, names)
    elif isinstance(logits, Iterable):
        chosen = [logits] if isinstance(logits, str) else list(logits)
    else:
        chosen = names if logits else []
    if not set(chosen) <= set(names):
        raise ValueError(f"Expected `logits` to be True, False or some of the outputs {names}; got {chosen}.")
    outputs = []
    for name, steps in found:
        last = _last_but(steps, keras.layers.Identity)
        activation_layer = last if name in chosen and _ends_in_probabilities(last) else None
        in_code = name in chosen and is_block(last) and _gives_probabilities(last, inventory)
        outputs.append(ModelOutput(name, steps, _last_but(steps, ELEMENTWISE), activation_layer, in_code))
    _require_unused_probabilities(outputs)
    return outputs


def _not_trained_as_values(model: keras.Model, names: list[str]) -> list[str]:
    """Under a loss such as `mse`, a final sigmoid is part of the prediction, and not a link to undo."""
    losses = model.loss if model.compiled else None
    if isinstance(losses, list | tuple):
        losses = dict(zip(names, keras.tree.flatten(losses), strict=False))
    elif not isinstance(losses, Mapping):
        losses = dict.fromkeys(names, losses)

    def reads_values(name: str) -> bool:
        own = keras.tree.flatten(losses.get(name))
        return any(loss is not None and KerasLoss(loss).reads == "values" for loss in own)

    return [name for name in names if not reads_values(name)]


def _require_unused_probabilities(outputs: list[ModelOutput]) -> None:
    for output, other in itertools.permutations(outputs, 2):
        removed = output.activation_layer
        if removed is not None and removed in other.steps and removed is not other.activation_layer:
            raise ValueError(
                f"Expected the probabilities of the output {output.name!r} to be used nowhere else, so that "
                f"it can give logits; {other.name!r} depends on them. Make its logits an output of the "
                "model, or leave it out of `logits`."
            )


def _steps_in_code(model: keras.Model, inventory: Inventory) -> list[tuple[str, list[keras.Operation]]]:
    """`steps_by_output` for a subclassed model. The order of calls is known, but not what an output reads.

    So a layer that gives one output is left off the others' steps. If they do read it, the dry run shows it.
    """
    outputs = inventory.dry_run(model).outputs
    found = [inventory.opened(model, place) for place in range(len(keras.tree.flatten(outputs)))]
    lasts = [steps[-1] for steps in found]
    is_keyed = isinstance(outputs, Mapping)
    names = [path[0] for path, _ in keras.tree.flatten_with_path(outputs)] if is_keyed else None
    return [
        (name, [step for step in steps[:-1] if step not in lasts] + steps[-1:])
        for name, steps in zip(names or [last.name for last in lasts], found, strict=True)
    ]


def _gives_probabilities(block: keras.Layer, inventory: Inventory) -> bool:
    try:
        outputs = [
            np.asarray(one, np.float32) for one in keras.tree.flatten(inventory.dry_run(block).outputs)
        ]
    except NotConvertible:
        return False
    return any(one.ndim > 1 and one.min() >= 0 and np.allclose(one.sum(-1), 1, atol=1e-2) for one in outputs)


def _ends_in_probabilities(step: keras.Operation | None) -> bool:
    """A recurrent layer's activation is inside its loop, where it cannot be taken away."""
    if isinstance(step, keras.layers.RNN):
        return False
    activation = getattr(step, "activation", None)
    return activation in _PROBABILITY_ACTIVATIONS or isinstance(step, keras.layers.Softmax)


def _last_but(steps: list[keras.Operation], kinds: type | tuple[type, ...]) -> keras.Operation | None:
    return next((step for step in reversed(steps) if not isinstance(step, kinds)), None)
