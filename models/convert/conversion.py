"""Turns a trained Keras model into its version under a method, keeping its weights."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import keras

from bayesian_layers._compat.private import layers_of
from bayesian_layers._progress import progress
from bayesian_layers.model.units import pass_units_on
from bayesian_layers.models.convert.converter import Converter
from bayesian_layers.models.convert.dry_run import NotConvertible
from bayesian_layers.models.convert.layer_state import has_graph, is_block
from bayesian_layers.models.convert.weights import train_only_updates
from bayesian_layers.models.factories.standard import LoRAFactory
from bayesian_layers.models.factory import LayerFactory, layer_factory


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The result of `convert`. Printing it lists the layers.

    Attributes:
        network: the new, uncompiled network.
        changed: what became of each changed layer, by its path in the original.
        skipped: why each layer that the method would have changed was only copied.
    """

    network: keras.Model
    changed: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for title, notes in ("Changed", self.changed), ("Not changed", self.skipped):
            lines += [f"{title}: {len(notes)}", *(f"  {path}: {note}" for path, note in notes.items())]
        return "\n".join(lines)


@progress("Converting")
def convert(
    model: keras.Model,
    method: str | LayerFactory,
    *,
    layers: Iterable[str] | None = None,
    logits: bool | Iterable[str] | None = None,
    factor_spread: float = 0.0,
    **options: Any,
) -> Conversion:
    """Copies a built Keras model, with the method's layers holding its trained weights.

    BatchEnsemble starts from the same predictions; rank-1, mean-field and MC dropout add their noise around
    them. A GP head replaces each output's last dense layer and needs training; the features below it stay the
    same, because each spectral bound is raised to what the trained kernel needs. `model` is left as it was.
    A LoRA ensemble starts from the same predictions, and trains only its updates and its members' heads.
    `"deterministic"` only removes a final softmax, for a temperature or a Laplace approximation.

    These are only copied, and the result's `skipped` lists them:

    - Embeddings, subclasses of stock layers, weights that a block adds itself, the layer in a
      `TimeDistributed`, and layers that are quantized or have Keras's own LoRA.
    - `SimpleRNN` and stacked cells, except under MC dropout.
    - The dropout of `Attention`, `ConvLSTM` and BERT's attention weights; stochastic depth; and noise or a
      softmax in a block's own code.
    - A custom block that cannot be rebuilt from its config, shares a layer with the rest of the model, reads
      a kernel without calling its layer, calls a layer only in training or on a tensor whose first axis is
      not the batch, or whose outputs would change. A subclassed model that fails as a whole is refused; if
      its inputs are not floats, convert `keras.Model(inputs, model(inputs))`.

    A converted custom block is wrapped in a layer that holds it as `.block`, and its class is still needed to
    load the model. A converted recurrent layer does not use cuDNN. `Lambda` and vocabulary layers are shared
    with the original. A softmax from which another output is computed cannot be removed, and is refused.

    Args:
        model: the trained model, with one output or several. The models and custom layers in it
            are entered too, and so is a subclassed model.
        method: a method's name or a `LayerFactory`.
        layers: names or paths (`base/conv1`, or `base` for all of it) of the layers to convert; by default
            all that are not frozen, and under LoRA all. MC dropout turns existing dropout on, and goes in
            front of any other layer named here.
            With neither, it goes in front of the hidden dense layers and the head.
        logits: whether to remove a final softmax or sigmoid, so that the network gives logits; or the names
            of the outputs from which to remove it. By default it is removed, unless `model` is compiled with
            a regression loss for that output, such as `"mse"`.
        factor_spread: ensemble members' factors start at N(1, factor_spread^2). Above 0 the members
            start further apart, and no longer from the same predictions. LoRA updates start at this share
            of their kernel's size.
        **options: the method's options, such as `ensemble_size` or `dropout_rate`.
    """
    _check_model(model)
    factory = layer_factory(method, **options)
    try:
        converter = Converter(model, factory, layers, logits)
        network, changes = converter.network(), converter.changes
    except NotConvertible as error:
        raise ValueError(
            f"Expected a model whose layers can be exchanged, but {error}. It needs a `get_config`, and "
            "layers that it keeps in attributes and calls. If its inputs are not floats, wrap it first: "
            "`keras.Model(inputs, model(inputs))`."
        ) from error
    if not changes.converted and type(factory) is not LayerFactory:
        reasons = "".join(f" {path}: {reason}." for path, reason in list(changes.skipped.items())[:3])
        raise ValueError(f"Expected layers that {method!r} can change; {model.name!r} has none.{reasons}")
    changes.copy_weights(factor_spread)
    if isinstance(factory, LoRAFactory):
        train_only_updates(network)
    pass_units_on(model, network)
    return Conversion(network, changes.changed, changes.skipped)


def _check_model(model: keras.Model) -> None:
    if not has_graph(model) and not (isinstance(model, keras.Model) and is_block(model)):
        raise ValueError(
            "Expected a Sequential or functional Keras 3 model, or a subclassed one that holds layers; got "
            f"{type(model).__name__}. Of a BayesianModel, convert the `network`; of an ensemble, each member."
        )
    if not (getattr(model, "outputs", None) if has_graph(model) else model.built):
        raise ValueError(f"Expected a built model; {model.name!r} has no input shape. Load or call it first.")
    if stateful := [layer.name for layer in layers_of(model, keras.layers.RNN) if layer.stateful]:
        raise ValueError(
            f"Expected layers that keep no state between batches, but {stateful[0]!r} has stateful=True. "
            "Make it stateless, and pass the history in each row."
        )
