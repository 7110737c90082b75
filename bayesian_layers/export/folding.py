"""Replays a traced graph into the one being traced, computing now whatever the inputs do not affect.

No variable, noise or call is left: only operations on the inputs, and constants. The network's loops are
unrolled. Those that follow it, such as the search for a quantile, stay loops.
"""

import collections
import contextlib
import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesian_layers._compat.graphs import called_graph
from bayesian_layers.export import NotPortable

_COPIES = ("Identity", "IdentityN", "StopGradient", "Snapshot", "EnsureShape", "CheckNumerics")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf")
_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv", "ResourceGather", "GatherV2")
_BLOCKS, _FEWEST_FOR_BLOCKS = 8, 512

# The converters keep an operation's name, by which the network's own kernels are found again in the file.
KERNEL_SCOPE = "with_a_kernel"


class PerDraw(NamedTuple):
    """A constant that differs between the draws, such as a drawn kernel."""

    values: list[tf.Tensor]


class Runtime(NamedTuple):
    """What a runtime lacks.

    Attributes:
        rewrites: by an operation's type, a function of its arguments that does without it.
        missing_dtypes: the types that it lacks, which are computed as float32.
    """

    rewrites: Mapping[str, Callable[..., Any]]
    missing_dtypes: tuple[tf.DType, ...]


class ConstantFolder:
    """Replays graphs. A value is an eager tensor if it is known, a `PerDraw`, or else a symbolic tensor.

    Args:
        select: turns a `PerDraw`'s stacked values into the current draw's tensor.
        in_network: whether the graphs are the network's, as against all that `predict` computes.

    Attributes:
        replaced_dtypes: the types that it has replaced by float32 so far.
    """

    def __init__(self, runtime: Runtime, select: Any = None, *, in_network: bool = False) -> None:
        self._runtime, self._select, self._in_network = runtime, select, in_network
        self._constants: dict[Any, tf.Tensor] = {}
        self._called = functools.cache(called_graph)
        self.replaced_dtypes: set[tf.DType] = set()

    def replay(
        self, fed: Sequence[tf.Tensor], values: Sequence[Any], wanted: Sequence[tf.Tensor]
    ) -> list[Any]:
        """The values of the `wanted` tensors of a graph, where those `fed` have `values`."""
        graph = wanted[0].graph
        found = {inner.name: outer for outer, inner in graph.captures}
        found |= {tensor.name: _known(value) for tensor, value in zip(fed, values, strict=True)}
        needed = _needed(wanted, found)
        uses = collections.Counter(t.name for t in itertools.chain(wanted, *(op.inputs for op in needed)))
        for op in graph.get_operations():
            if op in needed:
                results = self._apply(op, [found[t.name] for t in op.inputs])
                for tensor, result in zip(op.outputs, results, strict=True):
                    found.setdefault(tensor.name, result)
                uses.subtract(t.name for t in op.inputs)
                for tensor in op.inputs:  # Each step of drawing the kernels is as large as they are.
                    if not uses[tensor.name]:
                        found.pop(tensor.name, None)
        return [found[tensor.name] for tensor in wanted]

    def tensor(self, value: Any) -> Any:
        """A value as a tensor of the graph being traced. Equal constants are stored once."""
        if not _is_known(value):
            return value
        parts = value.values if isinstance(value, PerDraw) else [value]
        if parts[0].dtype in (tf.resource, tf.variant):
            raise NotPortable("It looks its inputs up in a hash table. Look them up before the network.")
        array = np.stack(parts).astype(self._supported_dtype(parts[0].dtype).as_numpy_dtype, copy=False)
        differs = (array[1:] != array[:1]).any()
        array = array if differs else array[0, ...]
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        key = (differs, array.dtype, array.shape, hashlib.sha256(content).digest())
        if key not in self._constants:
            self._constants[key] = self._select(array) if differs else tf.constant(array)
        return self._constants[key]

    def _supported_dtype(self, dtype: tf.DType) -> tf.DType:
        if dtype not in self._runtime.missing_dtypes:
            return dtype
        self.replaced_dtypes.add(dtype)
        return tf.float32

    def _apply(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        if op.type in _COPIES:
            return inputs
        if op.type in _CALLS:
            return self._call(op, "f", inputs)
        if op.type == "StridedSlice" and (sizes := _static_sizes(op, inputs)) is not None:
            return sizes
        if all(map(_is_known, inputs)) and not op.type.startswith("TensorList"):
            if draws := [len(value.values) for value in inputs if isinstance(value, PerDraw)]:
                each = [self._apply(op, [_in_draw(v, draw) for v in inputs]) for draw in range(draws[0])]
                return [PerDraw(list(values)) for values in zip(*each, strict=True)]
            if op.type not in _LOOPS + _BRANCHES:
                return _compute(op, inputs)
        if op.type in _LOOPS and not (self._in_network or all(map(_is_known, inputs))):
            return self._loop(op, inputs)
        if op.type in _LOOPS:
            while _decided(op, self._call(op, "cond", inputs)[0]):
                inputs = self._call(op, "body", inputs)
            return inputs
        if op.type in _BRANCHES:
            return self._call(op, "then_branch" if _decided(op, inputs[0]) else "else_branch", inputs[1:])
        has_kernel = op.type.startswith(_PRODUCTS) and (
            _may_have_kernel(op) if self._in_network else KERNEL_SCOPE in op.name
        )
        with tf.name_scope(KERNEL_SCOPE) if has_kernel else contextlib.nullcontext():
            return self._emit(op, inputs)

    def _call(self, op: tf.Operation, attribute: str, inputs: list[Any]) -> list[Any]:
        graph = self._called(op, attribute)
        return self.replay(graph.inputs, inputs, graph.outputs) if graph.outputs else []

    def _loop(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        """The same loop. What its body leaves alone is no part of its state, so constants stay known."""
        body = self._called(op, "body")
        moving = [
            place for place, tensor in enumerate(body.outputs) if _source(tensor) is not body.inputs[place]
        ]

        def with_state(state: Sequence[tf.Tensor]) -> list[Any]:
            moved = dict(zip(moving, state, strict=True))
            return [moved.get(place, value) for place, value in enumerate(inputs)]

        def called(attribute: str, wanted: Sequence[int], state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            inner = ConstantFolder(self._runtime)  # Its constants belong to the inner graph.
            inner.replaced_dtypes = self.replaced_dtypes
            results = inner._call(op, attribute, with_state(state))
            return [inner.tensor(results[place]) for place in wanted]

        state = tf.while_loop(
            lambda *state: called("cond", [0], state)[0],
            lambda *state: called("body", moving, state),
            [self.tensor(inputs[place]) for place in moving],
            shape_invariants=[op.outputs[place].shape for place in moving],
        )
        return with_state(state)

    def _emit(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        if op.type == "ResourceGather":
            with tf.init_scope():
                table = tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=op.get_attr("dtype"))
            return [
                tf.gather(self.tensor(table), self.tensor(inputs[1]), batch_dims=op.get_attr("batch_dims"))
            ]
        if op.type == "MatMul" and self._in_network and (matrix := _triangular(op, inputs[1])) is not None:
            return [self._by_blocks(self.tensor(inputs[0]), matrix)]
        if op.type == "Reshape" and (shape := op.outputs[0].shape):
            # The converters, and then the runtimes, plan better the more sizes are constants.
            sizes = [-1 if size is None else size for size in shape]
            if sizes.count(-1) > 1:
                given = tf.cast(self.tensor(inputs[1]), tf.int32)
                sizes = [given[axis] if size < 0 else size for axis, size in enumerate(sizes)]
            return [tf.reshape(self.tensor(inputs[0]), sizes)]
        arguments = _arguments(op, [self.tensor(value) for value in inputs])
        arguments |= {
            name: self._supported_dtype(v) for name, v in arguments.items() if isinstance(v, tf.DType)
        }
        results = self._runtime.rewrites.get(op.type, getattr(tf.raw_ops, op.type))(**arguments)
        results = tf.nest.flatten(results)
        for result, original in zip(results, op.outputs, strict=True):
            if tf.is_symbolic_tensor(result):
                result.set_shape(original.shape)
        return results

    def _by_blocks(self, rows: tf.Tensor, matrix: np.ndarray) -> tf.Tensor:
        """A product with an upper triangular matrix, most of whose zeros are neither stored nor read."""
        edges = np.linspace(0, len(matrix), _BLOCKS + 1, dtype=int)
        products = [rows[:, :end] @ matrix[:end, start:end] for start, end in itertools.pairwise(edges)]
        return tf.concat(products, 1)


def _triangular(op: tf.Operation, factor: Any) -> np.ndarray | None:
    """The second factor, if it is a large constant like the root of a GP head's covariance."""
    if not _is_known(factor) or isinstance(factor, PerDraw) or factor.dtype != tf.float32:
        return None
    matrix, is_plain = factor.numpy(), not (op.get_attr("transpose_a") or op.get_attr("transpose_b"))
    is_large_square = matrix.shape[0] == matrix.shape[1] >= _FEWEST_FOR_BLOCKS
    return matrix if is_plain and is_large_square and not np.tril(matrix, -1).any() else None


def _is_known(value: Any) -> bool:
    return isinstance(value, PerDraw) or (tf.is_tensor(value) and not tf.is_symbolic_tensor(value))


def _known(value: Any) -> Any:
    is_constant = tf.is_symbolic_tensor(value) and value.op.type == "Const"
    return _compute(value.op, [])[0] if is_constant else value


def _may_have_kernel(op: tf.Operation) -> bool:
    """A kernel comes from a variable, and is no literal. What needs float64 would not bear rounding."""
    floats = [tensor for tensor in op.inputs if tensor.dtype.is_floating]
    return not any(tensor.op.type == "Const" or tensor.dtype == tf.float64 for tensor in floats)


def _source(tensor: tf.Tensor) -> tf.Tensor:
    return _source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


def _in_draw(value: Any, draw: int) -> tf.Tensor:
    return value.values[draw] if isinstance(value, PerDraw) else value


def _needed(wanted: Sequence[tf.Tensor], given: Mapping[str, Any]) -> set[tf.Operation]:
    """The operations whose results are used, which leaves out assertions."""
    found, waiting = set(), list(wanted)
    while waiting:
        if (tensor := waiting.pop()).name not in given and tensor.op not in found:
            found.add(tensor.op)
            waiting += tensor.op.inputs
    return found


def _arguments(op: tf.Operation, inputs: list[Any]) -> dict[str, Any]:
    """What the operation's function in `tf.raw_ops` takes: the inputs, then the attributes that are free."""
    names, left, values = list(_parameters(op.type)), iter(inputs), []
    for declared in op.op_def.input_arg:
        if declared.number_attr or declared.type_list_attr:
            size = op.get_attr(declared.number_attr or declared.type_list_attr)
            values.append(list(itertools.islice(left, size if declared.number_attr else len(size))))
        else:
            values.append(next(left))
    stored_as = {"axis": "squeeze_dims"} if op.type == "Squeeze" else {}
    values += [op.get_attr(stored_as.get(name, name)) for name in names[len(values) :]]
    return dict(zip(names, values, strict=True))


@functools.cache
def _parameters(kind: str) -> tuple[str, ...]:
    return tuple(inspect.signature(getattr(tf.raw_ops, kind)).parameters)[:-1]  # The last is `name`.


def _compute(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    with tf.init_scope():
        if op.type == "Const":
            return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.get_attr("dtype"))]
        return tf.nest.flatten(getattr(tf.raw_ops, op.type)(**_arguments(op, inputs)))


def _static_sizes(op: tf.Operation, inputs: list[Any]) -> list[tf.Tensor] | None:
    """A slice of a tensor's shape, if it holds only sizes that are fixed, such as a sequence's length."""
    whole, *bounds = inputs
    if not (tf.is_symbolic_tensor(whole) and whole.op.type == "Shape" and whole.op.inputs[0].shape):
        return None
    if any(isinstance(bound, PerDraw) or not _is_known(bound) for bound in bounds):
        return None
    with tf.init_scope():
        shape = tf.constant([-1 if size is None else size for size in whole.op.inputs[0].shape], whole.dtype)
    sizes = _compute(op, [shape, *bounds])
    return sizes if (sizes[0].numpy() >= 0).all() else None


def _decided(op: tf.Operation, condition: Any) -> bool:
    outcomes = condition.values if isinstance(condition, PerDraw) else [condition]
    if not _is_known(condition) or len({bool(outcome.numpy()) for outcome in outcomes}) > 1:
        raise NotPortable(
            f"The loop or branch '{op.name}' depends on the inputs. For a recurrent layer, fix the "
            "sequence's length in `keras.Input` or with `input_signature`."
        )
    return bool(outcomes[0].numpy())
