"""Every use of an API that Keras or TensorFlow does not promise to keep."""

import inspect
from collections.abc import Collection
from types import FrameType
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters import get_data_adapter
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record

T = TypeVar("T")


def layers_of(model: keras.Layer, kind: type[T]) -> list[T]:
    """The layers of one kind in `model`, at any depth, each once, `model` itself included."""
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def dataset_of(batches: Any) -> tf.data.Dataset:
    """A Python generator or a `PyDataset`, as Keras itself converts it."""
    return get_data_adapter(batches).get_tf_dataset()


def running_method(names: Collection[str]) -> tuple[str | None, dict[str, Any]]:
    """The innermost `keras.Model` method on this thread's stack that is one of `names`, and its locals.

    Keras tells a layer nothing about the call that trains it. Only public method and argument names are
    read from the result.
    """
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in names and isinstance(frame.f_locals.get("self"), keras.Model):
            return frame.f_code.co_name, dict(frame.f_locals)
        frame = frame.f_back
    return None, {}


def variable_key(optimizer: keras.Optimizer, variable: Any) -> Any:
    """What identifies a weight in `update_step`, which is handed the backend's variable or a replica's."""
    return optimizer._var_key(variable)


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """Its place among the variables for which the optimizer was built."""
    return optimizer._get_variable_index(variable)


def is_recording() -> bool:
    """Whether a gradient tape is open."""
    return record.could_possibly_record()


def is_under_xla() -> bool:
    """Whether the function being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def computed_once(values: tf.Tensor) -> tf.Tensor:
    """Under XLA, keeps the making of `values` from being repeated inside each operation that reads them."""
    return xla.optimization_barrier(values)[0]


def is_squashed(outputs: tf.Tensor) -> bool:
    """Whether `outputs` came straight from a Keras softmax or sigmoid."""
    return hasattr(outputs, "_keras_logits")


class TrainerBase(keras.Model):
    """`keras.Model` with two of its private trainer steps replaced."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras's own averages the replicas' first batches, which fails when they differ in size or lie on
        # several workers.
        if data_batch is not None:
            self._prepare(data_batch)

    def _flatten_metrics_in_order(self, logs: dict[str, Any]) -> Any:
        # Keeps `loss, accuracy = model.evaluate(...)` working; the loss's parts are in the dict form.
        return super()._flatten_metrics_in_order({k: v for k, v in logs.items() if k not in ("nll", "kl")})
