"""Runs a function for many draws, doing once whatever does not depend on the draw.

The function is traced for one symbolic draw, and its graph is cut up. This works on operations, not on
layers, so it serves Sequential, functional and subclassed networks alike, and layers never see a draws axis.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf

Tensors = dict[str, tf.Tensor]

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_UNSEEDED = ("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal")
# What makes a result dearer to compute again than to keep: noise, power iterations and factorisations.
_COSTLY = ("StatelessRandomUniformFullIntV2", "StatelessWhile", "While", "Cholesky")
# What dense layers are made of. Each has a form that takes all the draws at once.
_BATCHED = frozenset(
    {"Placeholder", "Identity", "Reshape", "Cast", "FloorMod", "OneHot", "MatMul", "BiasAdd", "AddV2", "Sub"}
    | {"Mul", "Neg", "RealDiv", "Relu", "Sigmoid", "Tanh", "Softplus", "Softmax", "SplitV"}
)
_FEWEST_DRAWS_TO_BATCH, _MOST_BATCHED_ENTRIES = 16, 2**22


class Runner:
    """How the parts of a cut graph are run: as functions, and the draws one after another in a loop."""

    takes_no_rows = True  # Whether a batch may be empty.
    batches_draws = False  # Whether dense layers run for all draws at once, which pays only for one row.

    def between(self, traced: Any, fed: list[tf.Tensor], values: list[Any], wanted: list[tf.Tensor]) -> Any:
        """The values of the `wanted` tensors of a traced function, where those `fed` have `values`."""
        # `prune` also copies what lies before the fed tensors, though it never runs that. It fails there on
        # an operation, such as a split, of which only some outputs are fed. So the others are fed zeros.
        names = {t.name for t in fed}
        used = names | {t.name for op in _ancestors(wanted, names) for t in op.inputs}
        others = {t.name: t for one in fed for t in one.op.outputs if t.dtype.is_numeric}
        unused = [t for name, t in others.items() if name not in used and t.consumers()]
        zeros = [tf.zeros([size or 0 for size in t.shape], t.dtype) for t in unused]
        return traced.prune([*fed, *unused], wanted)(*values, *zeros)

    def over_draws(self, one_draw: Callable[[Any], Tensors], draws: int, specs: Any) -> Tensors:
        """What `one_draw` returns for each draw's number, stacked."""
        return tf.map_fn(one_draw, tf.range(draws), fn_output_signature=specs, parallel_iterations=2)


class _ForOneRow(Runner):
    takes_no_rows, batches_draws = False, True


LOOP, ONE_ROW = Runner(), _ForOneRow()


class DrawGraph:
    """`function(x, seed, index) -> {name: [rows, ...]}`, traced for inputs like `spec`."""

    def __init__(self, function: Callable[[Any, tf.Tensor, tf.Tensor], Tensors], spec: Any) -> None:
        def traced(seed: tf.Tensor, index: tf.Tensor, *x: tf.Tensor) -> Tensors:
            self._seed, self._index, self._x = seed, index, x
            self._outputs = function(tf.nest.pack_sequence_as(spec, x), seed, index)
            return self._outputs

        scalars = [tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.int32)]
        parts = [tf.TensorSpec(part.shape, part.dtype) for part in tf.nest.flatten(spec)]
        self._traced = tf.compat.v1.wrap_function(traced, scalars + parts)
        # Operations come in the order in which they were made, so each follows its sources.
        self._operations = self._traced.graph.get_operations()
        _require_pure(self._operations, _ancestors(self._outputs.values()))
        self._varying = self._descendants([self._index.op])

    def _descendants(self, roots: Iterable[tf.Operation]) -> set[tf.Operation]:
        found = set(roots)
        for op in self._operations:
            if not found.isdisjoint(_sources(op)):
                found.add(op)
        return found

    def reusable(self, draws: int) -> Iterator[tuple[str, int]]:
        """The name and bytes of each costly result that the rows do not affect, such as a drawn kernel."""
        costly = self._descendants(op for op in self._operations if op.type in _COSTLY)
        # Of a variable that is not simply read, such as a table, no fingerprint can be taken.
        opaque = [
            op
            for op in self._operations
            if op.type != "ReadVariableOp" and any(t.dtype == tf.resource for t in op.inputs)
        ]
        barred = self._descendants([*opaque, *(part.op for part in self._x)])
        waiting, seen = list(self._outputs.values()), set()
        while waiting:
            if (tensor := waiting.pop()).name in seen or tensor.op not in costly:
                continue
            seen.add(tensor.name)
            if tensor.op in barred or tensor.dtype != tf.float32 or not tensor.shape.is_fully_defined():
                waiting += tensor.op.inputs
            else:
                yield (
                    tensor.name,
                    4 * tensor.shape.num_elements() * (draws if tensor.op in self._varying else 1),
                )

    def prepare(self, names: Collection[str], seed: tf.Tensor, draws: int) -> Tensors:
        """Some `reusable` results, for `run`. Those that depend on the draw are `[draws, ...]`."""
        return self._evaluate(self._named(names), {self._seed.name: seed}, draws)

    def weights_behind(self, names: Collection[str]) -> list[tf.Tensor]:
        """The present values of the variables from which those results are made."""
        needed = _ancestors(self._named(names).values())
        reads = {
            op.inputs[0].name: op.outputs[0]
            for op in self._operations
            if op in needed and op.type == "ReadVariableOp"
        }
        return list(self._evaluate(reads, {}, 0).values())

    def can_batch(self, prepared: Collection[str], draws: int) -> bool:
        """Whether all the draws of one row can run at once, given those `reusable` results."""
        looped = _ancestors(self._outputs.values(), prepared) & self._varying
        results = [t.shape for op in looped for t in op.outputs]
        if not looped or draws < _FEWEST_DRAWS_TO_BATCH or any(op.type not in _BATCHED for op in looped):
            return False
        if any(shape.rank is None or None in shape[1:] for shape in results):
            return False
        return draws * sum(math.prod(n or 1 for n in shape) for shape in results) <= _MOST_BATCHED_ENTRIES

    def run(self, x: Any, seed: tf.Tensor, draws: int, prepared: Tensors, runner: Runner = LOOP) -> Tensors:
        """Each output as `[rows, draws, ...]`, or `[rows, 1, ...]` if the draw does not affect it."""
        given = {part.name: value for part, value in zip(self._x, tf.nest.flatten(x), strict=True)}
        found = self._evaluate(self._outputs, given | {self._seed.name: seed} | prepared, draws, runner)
        return {
            name: tf.transpose(value, [1, 0, *range(2, len(value.shape))])
            if self._outputs[name].op in self._varying
            else value[:, None]
            for name, value in found.items()
        }

    def _named(self, names: Iterable[str]) -> Tensors:
        return {name: self._traced.graph.get_tensor_by_name(name) for name in names}

    def _evaluate(self, wanted: Tensors, given: Tensors, draws: int, runner: Runner = LOOP) -> Tensors:
        """The values of some tensors from those of others. Both lead with the draws where those matter."""
        varying = {name: t for name, t in wanted.items() if t.op in self._varying}
        fixed = {name: t for name, t in wanted.items() if name not in varying}
        stacked = {name: given[name] for name, t in self._named(given).items() if t.op in self._varying}
        looped = _ancestors(varying.values(), given) & self._varying
        # What the loop reads from outside it.
        shared = {t.name: t for op in self._operations if op in looped for t in op.inputs}
        shared = {name: t for name, t in shared.items() if t.op not in self._varying and not _is_cheap(t)}
        known = {name: value for name, value in given.items() if name not in stacked}
        found, shared_values = self._call((fixed, shared), known, runner)

        def from_own(own: Tensors) -> Tensors:
            return self._call(varying, known | shared_values | own, runner)

        def one_draw(index: tf.Tensor) -> Tensors:
            return from_own({self._index.name: index} | {name: part[index] for name, part in stacked.items()})

        if varying and runner.batches_draws:
            found |= tf.vectorized_map(from_own, stacked | {self._index.name: tf.range(draws)})
        elif varying:
            specs = {name: tf.TensorSpec(t.shape, t.dtype) for name, t in varying.items()}
            found |= runner.over_draws(one_draw, draws, specs)
        return {
            name: tf.ensure_shape(found[name], [draws] * (name in varying) + t.shape.as_list())
            for name, t in wanted.items()
        }

    def _call(self, wanted: Any, given: Tensors, runner: Runner) -> Any:
        """Runs just the operations that lie between the given tensors and the wanted ones."""
        flat = tf.nest.flatten(wanted)
        open_ = [t for t in flat if t.name not in given]
        read = {t.name: t for op in _ancestors(open_, given) for t in op.inputs}
        # An operation that must run for one of its outputs cannot have another one fed.
        running = {t.op for t in (*read.values(), *open_) if t.name not in given}
        fed = [read[name] for name in given if name in read and read[name].op not in running]
        values = runner.between(self._traced, fed, [given[t.name] for t in fed], open_) if open_ else []
        values = given | {t.name: value for t, value in zip(open_, values, strict=True)}
        return tf.nest.pack_sequence_as(wanted, [values[t.name] for t in flat])


def _is_cheap(tensor: tf.Tensor) -> bool:
    """Constants stay in the loop, where shape inference and XLA can see them; captures are there anyway."""
    return tensor.op.type in ("Const", "Placeholder")


def _sources(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _ancestors(tensors: Iterable[tf.Tensor], given: Collection[str] = ()) -> set[tf.Operation]:
    """The operations that make `tensors`, where those named in `given` need no making."""
    found: set[tf.Operation] = set()
    waiting = [tensor.op for tensor in tensors if tensor.name not in given]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [*(t.op for t in op.inputs if t.name not in given), *op.control_inputs]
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
