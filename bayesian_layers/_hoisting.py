"""Runs a function for many draws, doing once whatever does not depend on the draw.

The function is traced for one symbolic draw, and its graph is cut in two. This works on operations, not on
layers, so it serves Sequential, functional and subclassed networks alike, and layers never see a draws axis.
"""

from collections.abc import Callable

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
        self._varying = {self._index.op}
        for op in self._traced.graph.get_operations():  # They come in the order in which they were made.
            if op.type in _WRITES + _UNSEEDED:
                raise ValueError(
                    f"Expected a network that writes no variable and makes no noise of its own in inference, "
                    f"but '{op.name}' does. Do not call layers with a fixed `training=True`; for dropout "
                    "that stays on use `bl.MCDropout`."
                )
            if any(source in self._varying for source in (*(t.op for t in op.inputs), *op.control_inputs)):
                self._varying.add(op)

    def _shared_inputs(self) -> list[tf.Tensor]:
        """What the operations that depend on the draw read from those that do not."""
        found = {
            tensor.name: tensor
            for op in self._traced.graph.get_operations()
            if op in self._varying
            for tensor in op.inputs
            if tensor.op not in self._varying and not _is_cheap(tensor)
        }
        return list(found.values())

    def run(self, indices: tf.Tensor) -> Tensors:
        """Each output as `[rows, len(indices), ...]`, or `[rows, 1, ...]` if the draw does not affect it."""
        varying = {name: t for name, t in self._outputs.items() if t.op in self._varying}
        fixed = {name: t for name, t in self._outputs.items() if name not in varying}
        if not varying:
            return {name: value[:, None] for name, value in self._traced(indices[0]).items()}
        shared = self._shared_inputs()
        shared_values, results = self._traced.prune([], (shared, fixed))() if shared or fixed else ([], {})
        results = {name: tf.ensure_shape(results[name], t.shape)[:, None] for name, t in fixed.items()}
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
