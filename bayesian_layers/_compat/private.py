"""Uses of APIs that Keras or TensorFlow do not promise to keep. The modules beside this one have more.

A private module is imported in the function that uses it, so that its loss cannot break the whole package.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, TypeVar

import keras
import tensorflow as tf

T = TypeVar("T")


def layers_of(model: keras.Layer, kind: type[T]) -> list[T]:
    """The layers of one kind in `model`, at any depth, each once, `model` itself included."""
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def dataset_of(batches: Any) -> tf.data.Dataset:
    """A Python generator or a `PyDataset`, as Keras itself converts it."""
    from keras.src.trainers.data_adapters import get_data_adapter

    adapter = get_data_adapter(batches)
    dataset, length = adapter.get_tf_dataset(), adapter.num_batches
    return dataset.apply(tf.data.experimental.assert_cardinality(length)) if length else dataset


def added_losses(model: keras.Layer) -> list[tf.Tensor]:
    """What `add_loss` and activity regularizers gave in the latest call: `losses` without the weights'."""
    return [loss for layer in model._flatten_layers() for loss in layer._get_own_losses()]


def keras_mask(outputs: tf.Tensor) -> tf.Tensor | None:
    return getattr(outputs, "_keras_mask", None)


def with_mask(outputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """A copy of `outputs` that carries this Keras mask."""
    outputs = tf.identity(outputs)
    outputs._keras_mask = mask
    return outputs


def compiled_metrics(
    model: keras.Model, y: dict[str, Any], y_pred: dict[str, Any]
) -> Iterator[tuple[str, keras.Metric, bool]]:
    """Each compiled metric, with its output's name and whether it is one of the `weighted_metrics`."""
    if (compiled := model._compile_metrics) is None:
        return
    if not compiled.built:
        compiled.output_names = list(y_pred) if len(y_pred) > 1 else None
        compiled.build(list(y.values()), list(y_pred.values()))
    for groups, weighted in ((compiled._flat_metrics, False), (compiled._flat_weighted_metrics, True)):
        for name, group in zip(y_pred, groups, strict=True):
            yield from ((name, metric, weighted) for metric in (group.metrics if group else ()))


@contextlib.contextmanager
def undoing_failed_build(model: keras.Layer) -> Iterator[None]:
    """Keras stores the input shapes of a build that fails, and would save them with the model."""
    unbuilt = [layer for layer in model._flatten_layers() if not layer.built]
    try:
        yield
    except Exception:
        for layer in unbuilt:
            if not layer.built or not all(part.built for part in layer._flatten_layers()):
                layer.built, layer._build_shapes_dict = False, None
        raise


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
    from tensorflow.python.eager import record

    return record.could_possibly_record()


def direct_call(traced: Any) -> Callable[..., Any]:
    """Calls a concrete function on tensors that are known to fit. Matching them takes as long as a row."""
    return lambda *arguments: traced._call_flat(
        [part for part in tf.nest.flatten(arguments) if part is not None], traced.captured_inputs
    )


def is_under_xla() -> bool:
    """Whether the function being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def computed_once(values: tf.Tensor) -> tf.Tensor:
    """Under XLA, keeps the making of `values` from being repeated inside each operation that reads them."""
    from tensorflow.compiler.tf2xla.python import xla

    return xla.optimization_barrier(values)[0]


class LossPart(keras.metrics.Mean):
    """Tracks one term of the loss for the logs."""


class TrainerBase(keras.Model):
    """`keras.Model` with two of its private trainer steps replaced."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Left to the subclass. Keras's own fails on replicas' batches that differ in size or in worker."""

    def _flatten_metrics_in_order(self, logs: dict[str, Any]) -> Any:
        # Keeps `loss, accuracy = model.evaluate(...)` working; the loss's parts are in the dict form.
        parts = [metric.name for metric in self.metrics if isinstance(metric, LossPart)]
        return super()._flatten_metrics_in_order({k: v for k, v in logs.items() if k not in parts})


def output_source(tensor: keras.KerasTensor) -> tuple[keras.Operation, int]:
    """The step that made a symbolic tensor, and the tensor's place among that step's outputs."""
    return tensor._keras_history.operation, tensor._keras_history.tensor_index
