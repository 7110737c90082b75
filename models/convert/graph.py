"""Walks and rebuilds Sequential and functional models, through any models nested in them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from bayesian_layers._compat.private import output_source
from bayesian_layers.models.backbones.backbone import Backbone
from bayesian_layers.models.convert.converted_block import ConvertedBlock
from bayesian_layers.models.convert.layer_state import has_graph

Open = Callable[[keras.Operation, int | None], list[keras.Operation]]
Replace = Callable[[keras.Layer], list[keras.Layer]]
# Layers whose replacements take the same further arguments: masks, initial states, keys and values.
_OF_SEVERAL_ARGUMENTS = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.MultiHeadAttention)


def steps(model: keras.Model, prefix: str = "") -> Iterator[tuple[str, keras.Operation]]:
    """Each layer or `keras.ops` operation from input to output, under a path such as `base/conv1`."""
    for step in model.layers if isinstance(model, keras.Sequential) else model.operations:
        if has_graph(step):
            yield from steps(step, f"{prefix}{step.name}/")
        elif isinstance(step, Backbone):
            yield from steps(step.encoder, f"{prefix}{step.name}/")
        elif not isinstance(step, keras.layers.InputLayer):
            yield prefix + step.name, step


def steps_by_output(model: keras.Model, opened: Open) -> list[tuple[str, list[keras.Operation]]]:
    """Each output's name, and in order the steps that it depends on. The outputs are in Keras's order.

    `opened(step, place)` gives what stands for a step; `place` says which of its outputs is wanted.
    """
    is_keyed = not isinstance(model, keras.Sequential) and isinstance(model.output, Mapping)
    outputs = model.output if is_keyed else {}
    named = [(key, tensor) for key in sorted(outputs) for tensor in keras.tree.flatten(outputs[key])]
    return [
        (name, _steps_to(tensor, opened))
        for name, tensor in named or [(output_source(tensor)[0].name, tensor) for tensor in model.outputs]
    ]


def _steps_to(tensor: keras.KerasTensor, opened: Open) -> list[keras.Operation]:
    last, place = output_source(tensor)
    found: list[keras.Operation] = []
    for step in keras.Function(keras.utils.get_source_inputs(tensor), tensor).operations:
        if step is last and has_graph(step) and getattr(step, "outputs", None):
            found += _steps_to(step.outputs[place], opened)
        elif has_graph(step):
            found += [part for _, inner in steps(step) for part in opened(inner, None)]
        elif not isinstance(step, keras.layers.InputLayer):
            found += opened(step, place if step is last else None)
    return found


def rebuild(model: keras.Model, replace: Replace) -> keras.Model:
    """An uncompiled model of the same wiring, for any batch size, with each layer's replacements in a row.

    `replace` is asked once for a layer, so one that is shared stays shared.
    """
    chains: dict[int, list[Any]] = {}

    def chain(step: keras.Operation) -> list[Any]:
        if id(step) not in chains:
            if has_graph(step):
                chains[id(step)] = [copy(step)]
            elif isinstance(step, Backbone):
                chains[id(step)] = [step.with_options(encoder=copy(step.encoder), trainable=True)]
            else:
                chains[id(step)] = replace(step) if isinstance(step, keras.Layer) else [step]
        return chains[id(step)]

    def call(step: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        links = chain(step)
        if isinstance(links[0], ConvertedBlock) and not isinstance(step, ConvertedBlock):
            return links[0].call_as_block(*args, **kwargs)
        is_alike = has_graph(step) or type(links[0]) is type(step) or isinstance(step, _OF_SEVERAL_ARGUMENTS)
        if len(links) == 1 and is_alike:
            return links[0](*args, **kwargs)
        x = args[0] if args else kwargs["inputs"]
        for link in links:
            x = link(x)
        return x

    def copy(source: keras.Model) -> keras.Model:
        if isinstance(source, keras.Sequential):
            layers = [link for layer in source.layers for link in chain(layer)]
            inputs = [_any_batch(tensor) for tensor in getattr(source, "inputs", ())]
            return keras.Sequential(inputs + layers, name=source.name)
        # A view without the source's compile settings, whose loss may expect probabilities.
        view = keras.Model(source.input, source.output, name=source.name)
        inputs = keras.tree.map_structure(_any_batch, source.input)
        return keras.models.clone_model(view, inputs, clone_function=lambda step: step, call_function=call)

    return copy(model)


def _any_batch(tensor: keras.KerasTensor) -> keras.KerasTensor:
    return keras.Input(tensor.shape[1:], dtype=tensor.dtype, name=tensor.name)
