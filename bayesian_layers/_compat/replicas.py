"""Running on all of a strategy's replicas, and keeping them alike."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    """Whether other processes must join every distributed call."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False
    return strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def is_distributed(strategy: tf.distribute.Strategy) -> bool:
    return strategy.num_replicas_in_sync > 1 or isinstance(strategy, tf.distribute.TPUStrategy)


def scope_of(model: keras.Model) -> Any:
    """The context in which to create variables for `model`."""
    return contextlib.nullcontext() if tf.distribute.has_strategy() else model.distribute_strategy.scope()


def among_replicas() -> bool:
    """Whether the caller runs as one of several replicas."""
    replica = tf.distribute.get_replica_context()
    return replica is not None and replica.num_replicas_in_sync > 1


def only_cpus() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def on_replicas(
    strategy: tf.distribute.Strategy, function: Callable[..., Any]
) -> Callable[..., Iterator[Any]]:
    """Makes `(dataset, *arguments)` yield `function(batch, *arguments)`, with all replicas' rows in order."""

    def gather(value: Any) -> Any:
        return None if value is None else strategy.gather(value, axis=0)

    @tf.function(reduce_retracing=True, autograph=False)
    def step(batch: Any, *arguments: Any) -> Any:
        if not is_distributed(strategy):
            return function(batch, *arguments)
        return tf.nest.map_structure(gather, strategy.run(function, (batch, *arguments)))

    def run(dataset: tf.data.Dataset, *arguments: Any) -> Iterator[Any]:
        for batch in strategy.experimental_distribute_dataset(dataset):
            yield step(batch, *arguments)

    return run


class ShareStatistics(keras.callbacks.Callback):
    """Gives every replica the first one's batch statistics, which are those that get saved.

    Keras lets each replica keep its own, so a row's answer would depend on the replica that it fell to.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        layers = layers_of(model, keras.layers.BatchNormalization)
        own = [layer for layer in layers if layer.trainable and not layer.synchronized]
        self._variables = [variable for layer in own for variable in layer.non_trainable_weights]
        strategy = model.distribute_strategy

        @tf.function(autograph=False)  # A TPU runs nothing eagerly.
        def read() -> list[tf.Tensor]:
            copies = strategy.run(lambda: [tf.convert_to_tensor(v.value)[None] for v in self._variables])
            return [strategy.gather(each, axis=0)[0] for each in copies]

        self._read = read

    def on_test_begin(self, logs: Any = None) -> None:
        for variable, value in zip(self._variables, self._read() if self._variables else [], strict=True):
            variable.assign(value)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()
