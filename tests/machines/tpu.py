"""Stands in for a TPU of two cores, with no network, metadata server or TPU library.

The strategy is the real `tf.distribute.TPUStrategy`, and each step is traced by TensorFlow's own
`tpu.replicate`. XLA then compiles that very trace for the CPU, and runs it. As on a TPU, a size that the
trace leaves free is dynamic: the input is padded, and XLA is told its real size only as the step runs.

The cores cannot exchange values, so a sum over them is one core's value twice. A step that writes variables
runs on the first core alone, and any other on both.
"""

import contextlib
import dataclasses
import types
from unittest import mock

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.distribute import distribute_utils, tpu_strategy
from tensorflow.python.tpu.ops import tpu_ops

from tests.machines.gpu import listing

CORES = 2
_PADDING = 3
_NOT_ON_A_TPU = (tf.float64, tf.complex128, tf.string)

# The operations that only a TPU's runtime has, as one core would compute them.
_ON_ONE_CORE = {
    "tpu_replicate_metadata": lambda **_: tf.no_op(),
    "tpu_compilation_result": lambda: tf.constant(0),
    "tpu_replicated_input": lambda inputs, name=None, **_: tf.identity(inputs[0], name),
    "tpu_replicated_output": lambda value, cores, name=None: [tf.identity(value, name)] * cores,
    "cross_replica_sum": lambda value, *_, **__: tf.convert_to_tensor(value) * CORES,
    "all_to_all": lambda value, concat_dimension, split_dimension, split_count: tf.concat(
        tf.split(value, split_count, split_dimension)[:1] * split_count, concat_dimension
    ),
}


@dataclasses.dataclass
class Step:
    """A function that was given to `strategy.run`, and what its trace holds."""

    name: str
    shapes: list[tuple]  # Of its inputs, with None for a dynamic size.
    dtypes: set[tf.DType]  # Of all that it computes.

    @property
    def is_dynamic(self):
        return any(None in shape for shape in self.shapes)


class _DeviceName(str):
    """A CPU's name, which passes the strategy's test for a TPU's."""

    def __contains__(self, part):
        return part == "device:TPU:" or str.__contains__(self, part)


class Resolver:
    def __init__(self, tpu=None):
        self.tpu = tpu

    def get_tpu_system_metadata(self):
        names = (f"/job:localhost/replica:0/task:0/device:CPU:{core}" for core in range(CORES))
        devices = [types.SimpleNamespace(name=_DeviceName(name)) for name in names]
        return types.SimpleNamespace(
            devices=devices, num_cores=CORES, num_hosts=1, num_of_cores_per_host=CORES
        )


@contextlib.contextmanager
def tpu_machine():
    """Within it, the usual four lines that set up a TPU give the stand-in.

    Yields:
        An object whose `calls` are those lines' calls, and whose `steps` are the `Step`s traced so far.
    """
    machine = types.SimpleNamespace(calls=mock.Mock(), steps=[])
    machine.calls.resolver.side_effect = Resolver
    real_run, real_init = tpu_strategy.TPUExtended.tpu_run, tf.distribute.TPUStrategy.__init__

    def init(strategy, resolver):
        assert isinstance(resolver, Resolver), "any other resolver would look for a real TPU"
        machine.calls.strategy(resolver)
        real_init(strategy, resolver)
        strategy._enable_packed_variable_in_eager_mode = False  # Only a TPU's runtime unpacks them.

    def run(extended, function, args, kwargs, options=None):
        def replicated(args, kwargs):
            results = []  # Inside a compiled function, `tpu.replicate` cannot return None among its tensors.

            def only_tensors(*args, **kwargs):
                results.append(function(*args, **kwargs))
                return [value for value in tf.nest.flatten(results[0]) if value is not None]

            whole = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)
            found = iter(
                distribute_utils.select_replica(0, real_run(extended, only_tensors, args, kwargs, whole))
            )
            return tf.nest.map_structure(lambda value: None if value is None else next(found), results[0])

        return _run_on_cores(replicated, (args, kwargs), getattr(function, "__name__", ""), machine.steps)

    patches = [
        mock.patch.object(tf.distribute.cluster_resolver, "TPUClusterResolver", machine.calls.resolver),
        mock.patch.object(tf.config, "experimental_connect_to_cluster", machine.calls.connect),
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system", machine.calls.initialize),
        mock.patch.object(tf.distribute.TPUStrategy, "__init__", init),
        mock.patch.object(tpu_strategy.TPUExtended, "tpu_run", run),
        mock.patch.multiple(tpu_ops, **_ON_ONE_CORE),
        listing("TPU", ["logical"]),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield machine


def _run_on_cores(replicated, arguments, name, steps):
    shares = [tf.nest.flatten(distribute_utils.select_replica(core, arguments)) for core in range(CORES)]
    structure = distribute_utils.select_replica(0, arguments)
    places = [place for place, part in enumerate(shares[0]) if tf.is_tensor(part)]
    shapes = [
        tuple(shares[0][place].shape.most_specific_compatible_shape(shares[1][place].shape))
        for place in places
    ]

    results = []

    @tf.function(jit_compile=True, autograph=False)
    def compiled(padded, sizes):
        parts = list(shares[0])
        for place, shape, values, size in zip(places, shapes, padded, sizes, strict=True):
            for axis in (axis for axis, known in enumerate(shape) if known is None):
                values = xla.set_dynamic_dimension_size(values, axis, size[axis])
            values.set_shape(shape)
            parts[place] = values
        results.append(replicated(*tf.nest.pack_sequence_as(structure, parts)))
        tensors = [value for value in tf.nest.flatten(results[0]) if value is not None]
        # XLA's runtime for CPUs crashes on some results of a dynamic size, so they leave with their padding.
        return [(_with_padding(value), tf.shape(value)) for value in tensors]

    def inputs(core):
        sizes = [tf.shape(shares[core][place]) for place in places]
        padded = []
        for place, shape, size in zip(places, shapes, sizes, strict=True):
            values = shares[core][place]
            if None in shape:
                longest = tf.reduce_max([tf.shape(share[place]) for share in shares], 0)
                bound = (longest // _PADDING + 1) * _PADDING
                extra = tf.where([known is None for known in shape], bound - size, 0)
                values = tf.pad(values, tf.stack([0 * extra, extra], 1))
            padded.append(tf.ensure_shape(values, shape))
        return padded, sizes

    step = compiled.get_concrete_function(*inputs(0))
    definition = step.graph.as_graph_def()
    nodes = [*definition.node, *(node for one in definition.library.function for node in one.node_def)]
    dtypes = {tf.as_dtype(value.type) for node in nodes for value in node.attr.values() if value.type}
    steps.append(Step(name, shapes, dtypes))
    if lacking := dtypes.intersection(_NOT_ON_A_TPU):
        raise TypeError(f"A TPU cannot run '{name}', which holds {sorted(dtype.name for dtype in lacking)}.")

    def outputs(core):
        found = iter(step(*inputs(core)))

        def unpadded(like):
            values, size = next(found)
            return tf.ensure_shape(
                tf.slice(values, 0 * size, size) if like.shape.rank else values, like.shape
            )

        return tf.nest.map_structure(lambda like: None if like is None else unpadded(like), results[0])

    first = outputs(0)
    if any(node.op.startswith(("Assign", "ResourceApply", "ResourceScatter")) for node in nodes):
        second = tf.nest.map_structure(lambda value: None if value is None else tf.identity(value), first)
    else:
        second = outputs(1)
    return distribute_utils.regroup([first, second])


def _with_padding(values):
    for axis in (axis for axis, known in enumerate(values.shape) if known is None):
        values = xla.remove_dynamic_dimension_size(values, axis)
    return values
