"""Running a function over a data set on all of a strategy's replicas."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    """Whether other processes must join every distributed call."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False
    return strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def is_distributed(strategy: tf.distribute.Strategy) -> bool:
    return strategy.num_replicas_in_sync > 1 or isinstance(strategy, tf.distribute.TPUStrategy)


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
