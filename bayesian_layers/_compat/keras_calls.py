"""What Keras does around a layer's `call`, and does not show to the layer."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf


def outermost_call() -> dict[str, Any]:
    """Keras's record of the call of the whole model, such as its `training`. Layers may add to it."""
    from keras.src.backend.common import global_state

    context = global_state.get_global_attribute("current_call_ctx")
    return {} if context is None else vars(context)


def logits_behind(outputs: Any) -> tf.Tensor | None:
    """The input of the Keras softmax or sigmoid that `outputs` came straight from, if they did."""
    return getattr(outputs, "_keras_logits", None)


def is_exporting() -> bool:
    """Whether Keras's own `export`, or `tf.saved_model.save`, is tracing the caller."""
    frame = None if tf.executing_eagerly() else inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("keras.src.export") or module == "tensorflow.python.saved_model.save":
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def calls_replaced(replacements: Sequence[tuple[keras.Layer, Callable[..., Any]]]) -> Iterator[None]:
    """Within it, each layer runs the function beside it in place of its `call`."""
    before = [vars(layer).get("call") for layer, _ in replacements]
    for layer, function in replacements:
        vars(layer)["call"] = function
    try:
        yield
    finally:
        for (layer, _), own in zip(replacements, before, strict=True):
            vars(layer).pop("call", None)
            if own is not None:
                vars(layer)["call"] = own


class WhenLoaded(keras.layers.Layer):
    """Runs a function once a model's weights are loaded, for which Keras has no hook.

    Keras loads a model's attributes in the order of their names, with the private ones last. So the model
    shows this as a private property.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__(name="when_loaded")
        self._function = function

    def load_own_variables(self, store: Any) -> None:
        self._function()
