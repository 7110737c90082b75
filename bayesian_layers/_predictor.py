"""A model's compiled inference functions, and the batching of users' rows through them."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from bayesian_layers._data import is_stream, unpack
from bayesian_layers._private import dataset_of
from bayesian_layers._replicas import is_distributed, on_replicas, spans_workers
from bayesian_layers._signature import Signature

BATCH_SIZE = 256  # For inference, where the answer does not depend on it.

BatchFunction = Callable[[Any, tf.Tensor], Any]  # (x, seed) -> tensors that lead with the rows


class Predictor:
    """Traces each function once, with a free batch size, and runs it batch by batch."""

    def __init__(self, signature: Signature, strategy: tf.distribute.Strategy) -> None:
        self._signature = signature
        # Each worker of several predicts by itself, so that one may do so without the others.
        self._strategy = strategy if is_distributed(strategy) and not spans_workers(strategy) else None
        self._functions: dict[Any, Any] = {}
        self.jit_compile = False

    def forget(self, name: str | None = None) -> None:
        """Drops the traces of one function, or of all. A key starts with its function's name."""
        self._functions = {key: f for key, f in self._functions.items() if name not in (None, key[0])}

    def compiled(self, key: Any, function: BatchFunction, x: Any) -> BatchFunction:
        """`function` for batches like `x`, which has been through `Signature.tensors`."""
        specs = tuple(tf.TensorSpec(spec.shape, spec.dtype) for spec in tf.nest.flatten(self._signature.spec))
        if (*key, specs) not in self._functions:
            signature = [tf.nest.pack_sequence_as(x, specs), tf.TensorSpec([], tf.int64)]
            self._functions[*key, specs] = tf.function(
                function, input_signature=signature, autograph=False, jit_compile=self.jit_compile
            )
        return self._functions[*key, specs]

    def batches(self, x: Any, batch_size: int | None) -> Iterator[Any]:
        """The inputs alone, checked. Arrays are sliced, never copied whole."""
        if is_stream(x):
            several = isinstance(self._signature.spec, list | tuple)
            for batch in x if isinstance(x, tf.data.Dataset) else dataset_of(x):
                bare = several and isinstance(batch, tuple) and len(batch) > 1 and tf.is_tensor(batch[0])
                yield self._signature.checked(batch if bare else unpack(batch)[0])
            return
        arrays, size = self._signature.arrays(x), batch_size or BATCH_SIZE
        for start in range(0, max(len(tf.nest.flatten(arrays)[0]), 1), size):
            rows = slice(start, start + size)
            yield self._signature.checked(tf.nest.map_structure(lambda array, rows=rows: array[rows], arrays))

    def run(self, key: Any, function: BatchFunction, x: Any, seed: int) -> Any:
        """`function` on one batch, shared among the replicas if there are several."""
        seed_tensor = tf.constant(seed, tf.int64)
        if self._strategy is None or tf.nest.flatten(x)[0].shape[0] < self._strategy.num_replicas_in_sync:
            return self.compiled(key, function, x)(x, seed_tensor)
        if key not in self._functions:
            self._functions[key] = on_replicas(self._strategy, function)
        return next(self._functions[key](tf.data.Dataset.from_tensors(x), seed_tensor))


def join(batches: list[Any]) -> Any:
    """The batches' results, end to end."""
    if not batches:
        raise ValueError("Expected some rows. Received an empty data set.")
    if len(batches) == 1:
        return batches[0]
    return tf.nest.map_structure(lambda *parts: None if parts[0] is None else tf.concat(parts, 0), *batches)
