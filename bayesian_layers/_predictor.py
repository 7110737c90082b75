"""A model's compiled inference functions, and the batching of users' rows through them."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import dataset_of, is_recording
from bayesian_layers._compat.replicas import is_distributed, on_replicas, only_cpus, spans_workers
from bayesian_layers._data import is_stream, unpack
from bayesian_layers._inputs.signature import Signature
from bayesian_layers._sampling import Prepared, Sampler, doubled
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.predictive import Parameters

BATCH_SIZE = 256  # For inference, where the answer does not depend on it.
_SEED = tf.TensorSpec([], tf.int64)

Finish = Callable[[Any, Parameters], Any]  # (x, its parameters) -> tensors that lead with the rows


@dataclasses.dataclass(frozen=True)
class _Kept:
    """It is replaced whole and never changed, so threads may share a model."""

    key: Any = None
    prepared: Prepared | None = None


class Predictor:
    """Traces each function once, with a free batch size, and runs it batch by batch.

    On a CPU, where noise costs more than the products, it keeps the latest seed's drawn weights.
    """

    def __init__(
        self,
        network: keras.Layer,
        likelihood: Likelihood,
        signature: Signature,
        strategy: tf.distribute.Strategy,
    ) -> None:
        self._network, self._likelihood, self._signature = network, likelihood, signature
        # Each worker of several predicts by itself, so that one may do so without the others.
        self._strategy = strategy if is_distributed(strategy) and not spans_workers(strategy) else None
        self._traces: dict[Any, Any] = {}
        self._kept = _Kept()
        self.jit_compile = False

    def forget(self, name: str | None = None) -> None:
        """Drops the traces of one function, or of all. A key starts with its function's name."""
        self._traces = {key: trace for key, trace in self._traces.items() if name not in (None, key[0])}
        if name is None:
            self._kept = _Kept()

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        return self._traces[key] if key in self._traces else self._traces.setdefault(key, make())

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

    def run(self, finish: Finish, x: Any, seed: int, samples: int) -> Any:
        """`finish` of one batch's parameters, shared among the replicas if there are several."""
        strategy, shape = self._strategy, tf.nest.flatten(x)[0].shape
        if shape[0] == 1 and len(shape) > 3 and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1":
            twice = self.run_here(finish, doubled(x), seed, samples)
            return tf.nest.map_structure(lambda t: None if t is None else t[:1], twice)
        if strategy is None or shape[0] < strategy.num_replicas_in_sync:
            return self.run_here(finish, x, seed, samples)

        def step(x: Any, seed: tf.Tensor) -> Any:
            return finish(x, Sampler(self._network, self._likelihood, x, samples).parameters(x, seed))

        shared = self._once((finish.__name__, samples), lambda: on_replicas(strategy, step))
        return next(shared(tf.data.Dataset.from_tensors(x), tf.constant(seed, tf.int64)))

    def run_here(self, finish: Finish, x: Any, seed: int, samples: int) -> Any:
        """`run` on one device. `x` has been through `Signature.tensors`."""
        specs = tuple(tf.TensorSpec(spec.shape, spec.dtype) for spec in tf.nest.flatten(self._signature.spec))
        like, key = tf.nest.pack_sequence_as(x, specs), (samples, specs)
        sampler = self._once(
            ("sampler", key), lambda: Sampler(self._network, self._likelihood, like, samples)
        )
        # A tape must see the weights being drawn, or its gradients would miss them.
        prepared = self._prepared(sampler, key, seed) if only_cpus() and not is_recording() else None

        def trace() -> Any:
            def function(x: Any, seed: tf.Tensor, prepared: Prepared | None) -> Any:
                return finish(x, sampler.parameters(x, seed, prepared))

            return _concrete(function, like, _SEED, prepared, jit_compile=self.jit_compile)

        return self._once((finish.__name__, key, prepared is None), trace)(
            x, tf.constant(seed, tf.int64), prepared
        )

    def _prepared(self, sampler: Sampler, key: Any, seed: int) -> Prepared | None:
        if not any(sampler.reused):
            return None
        weights = self._once(("fingerprint", key), lambda: _concrete(sampler.fingerprint))()
        wanted, kept = (key, seed, weights.numpy().tobytes()), self._kept
        if kept.key != wanted:
            kept = self._kept = _Kept()  # The old draws are freed before the new ones are made.
            prepare = self._once(("prepare", key), lambda: _concrete(sampler.prepare, _SEED))
            kept = self._kept = _Kept(wanted, prepare(tf.constant(seed, tf.int64)))
        return kept.prepared


def _concrete(function: Callable[..., Any], *arguments: Any, jit_compile: bool = False) -> Any:
    return tf.function(function, autograph=False, jit_compile=jit_compile).get_concrete_function(*arguments)


def join_arrays(batches: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """`join` for `predict`. It empties the batches as it goes, so that little is held twice."""
    _require_rows(batches)
    return {name: np.concatenate([batch.pop(name) for batch in batches]) for name in list(batches[0])}


def _require_rows(batches: list[Any]) -> None:
    if not batches:
        raise ValueError("Expected some rows. Received an empty data set.")


def join(batches: list[Any]) -> Any:
    """The batches' results, end to end."""
    _require_rows(batches)
    if len(batches) == 1:
        return batches[0]
    return tf.nest.map_structure(lambda *parts: None if parts[0] is None else tf.concat(parts, 0), *batches)
