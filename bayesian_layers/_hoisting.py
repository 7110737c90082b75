"""Runs a function for many draws, doing once whatever does not depend on the draw.

The function is traced for one symbolic draw, and its graph is cut in two. This works on operations, not on
layers, so it serves Sequential, functional and subclassed networks alike, and layers never see a draws axis.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

Tensors = dict[str, tf.Tensor]

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_UNSEEDED = ("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal")


class DrawGraph:
    """`function(index) -> {name: [rows, ...]}`, traced. It must be made inside a `tf.function`."""

    def __init__(self, function: Callable[[tf.Tensor], Tensors]) -> None:
        def traced(index: tf.Tensor) -> Tensors:
            self._index, self._outputs = index, function(index)
            return self._outputs

        self._traced = tf.compat.v1.wrap_function(traced, [tf.TensorSpec([], tf.int32)])
        needed = _ancestors(self._outputs.values())
        # Operations come in the order in which they were made, so each follows its sources.
        operations = self._traced.graph.get_operations()
        _require_pure(operations, needed)
        self._varying = {self._index.op}
        shared: Tensors = {}
        for op in operations:
            if op in needed and not self._varying.isdisjoint(_sources(op)):
                self._varying.add(op)
                shared |= {t.name: t for t in op.inputs if t.op not in self._varying and not _is_cheap(t)}
        self._shared = list(shared.values())  # What the varying operations read from the others.

    def run(self, indices: tf.Tensor) -> Tensors:
        """Each output as `[rows, len(indices), ...]`, or `[rows, 1, ...]` if the draw does not affect it."""
        varying = {name: t for name, t in self._outputs.items() if t.op in self._varying}
        fixed = {name: t for name, t in self._outputs.items() if name not in varying}
        shared = self._shared
        nothing: Any = ([], {})
        shared_values, results = self._traced.prune([], (shared, fixed))() if shared or fixed else nothing
        results = {name: tf.ensure_shape(results[name], t.shape)[:, None] for name, t in fixed.items()}
        if not varying:
            return results
        one_draw = self._traced.prune([self._index, *shared], varying)
        stacked = tf.map_fn(
            lambda index: dict(one_draw(index, *shared_values)),
            indices,
            fn_output_signature={name: tf.TensorSpec(t.shape, t.dtype) for name, t in varying.items()},
            parallel_iterations=2,
        )
        for name, tensor in varying.items():
            value = tf.ensure_shape(stacked[name], indices.shape + tensor.shape)
            results[name] = tf.transpose(value, [1, 0, *range(2, len(value.shape))])
        return results


def _is_cheap(tensor: tf.Tensor) -> bool:
    """Constants stay in the loop, where shape inference and XLA can see them; captures are there anyway."""
    return tensor.op.type in ("Const", "Placeholder")


def _sources(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _ancestors(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    waiting = [tensor.op for tensor in tensors]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += _sources(op)
    return found


def _require_pure(operations: list[tf.Operation], needed: set[tf.Operation]) -> None:
    """Refuses a network that updates statistics, or whose outputs depend on noise of its own.

    A seed that advances without reaching the outputs is harmless, as the write is cut away: Keras's recurrent
    layers draw dropout masks in inference too, and leave them unused.
    """
    for op in operations:
        writes = op.type in _WRITES and (op.inputs[1].dtype.is_floating or op.inputs[0].op in needed)
        if writes or (op.type in _UNSEEDED and op in needed):
            raise ValueError(
                f"Expected a network that writes no variable and makes no noise of its own in inference, "
                f"but '{op.name}' does. Do not call layers with a fixed `training=True`; for dropout "
                "that stays on use `bl.MCDropout`."
            )
