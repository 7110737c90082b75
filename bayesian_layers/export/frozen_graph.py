"""The predictor as one graph with no variables or noise, which is what the converters take."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesian_layers._draws.hoisting import Runner, Tensors
from bayesian_layers.export import NotPortable, Servable
from bayesian_layers.export.folding import KERNEL_SCOPE, ConstantFolder, PerDraw, Runtime

MAX_BYTES = 2 * 10**9  # Of a protocol buffer, in which both converters hold the graph.

_SMALLER = "Use fewer `samples`; a rank-1, dropout or last-layer method; or `bl.inference.distill`."


class FrozenGraph(NamedTuple):
    """A function of the inputs in order, named `input_0`..., that returns a dict of tensors.

    Attributes:
        names: what the user calls those inputs.
        size: the bytes of its constants.
        drops_float64: whether it computes in float32 what the model computes in float64.
    """

    function: Any
    specs: list[tf.TensorSpec]
    names: list[str]
    size: int
    drops_float64: bool


def freeze(servable: Servable, runtime: Runtime) -> FrozenGraph:
    given = tf.nest.flatten(servable.spec)
    if servable.drawn_bytes > MAX_BYTES:
        needed = f"{servable.drawn_bytes / 1e9:.1f} GB"
        raise NotPortable(f"Its drawn weights would take {needed}, and a file holds 2 GB. {_SMALLER}")
    dtypes = [tf.float32 if spec.dtype in runtime.missing_dtypes else spec.dtype for spec in given]
    specs = [tf.TensorSpec(spec.shape, dtypes[place], f"input_{place}") for place, spec in enumerate(given)]

    def with_draws(*inputs: tf.Tensor) -> Tensors:
        runner = _AllDrawsAtOnce(runtime._replace(missing_dtypes=()), tf.minimum(tf.shape(inputs[0])[0], 0))
        return servable.serve(tf.nest.pack_sequence_as(servable.spec, inputs), None, runner)

    first = tf.function(with_draws, specs, autograph=False).get_concrete_function()
    folder = ConstantFolder(runtime)

    def serve(*inputs: tf.Tensor) -> Tensors:  # A second pass, over the summary and the batched draws.
        values = folder.replay(first.inputs[: len(inputs)], inputs, first.outputs)
        return tf.nest.pack_sequence_as(first.structured_outputs, [folder.tensor(value) for value in values])

    function = tf.function(serve, specs, autograph=False)
    constants = [op for op in function.get_concrete_function().graph.get_operations() if op.type == "Const"]
    size = sum(op.outputs[0].shape.num_elements() * op.outputs[0].dtype.size for op in constants)
    return FrozenGraph(
        function, specs, [spec.name for spec in given], size, tf.float64 in folder.replaced_dtypes
    )


def warn_if_large(frozen: FrozenGraph, weight_bytes: int) -> None:
    if frozen.size > max(2 * weight_bytes, 10**5):
        warnings.warn(
            f"The file will take about {frozen.size / 1e6:.3g} MB before any quantization, for "
            f"{weight_bytes / 1e6:.3g} MB of weights, because it holds every draw. {_SMALLER}",
            stacklevel=5,
        )


class _AllDrawsAtOnce(Runner):
    """Folds the draws into the batch, so that a kernel that they share is stored once, and read once.

    Args:
        zero: a 0 that comes from the inputs. A converter cannot expand a constant that is indexed with it.
    """

    takes_no_rows = False

    def __init__(self, runtime: Runtime, zero: tf.Tensor) -> None:
        self._runtime, self._zero, self._folder = runtime, zero, ConstantFolder(runtime, in_network=True)

    def between(self, traced: Any, fed: list[tf.Tensor], values: list[Any], wanted: list[tf.Tensor]) -> Any:
        return self._folder.replay(fed, values, wanted)

    def over_draws(self, one_draw: Callable[[Any], Tensors], draws: int, specs: Any) -> Tensors:
        with tf.init_scope():
            numbers = [tf.constant(number) for number in range(draws)]

        def tensors(number: Any) -> Tensors:
            return {name: self._folder.tensor(value) for name, value in one_draw(number).items()}

        def any_draw(index: tf.Tensor) -> Tensors:
            self._folder = ConstantFolder(self._runtime, lambda s: self._select(s, index), in_network=True)
            return tensors(PerDraw(numbers))

        outer, logger = self._folder, tf.get_logger()
        was_disabled, logger.disabled = logger.disabled, True  # It would log the error that is handled here.
        try:
            return tf.vectorized_map(any_draw, tf.range(draws), fallback_to_while_loop=False)
        except ValueError:  # Some operations have no batched form, such as convolving with many kernels.
            self._folder = outer
            return tf.nest.map_structure(lambda *each: tf.stack(each), *map(tensors, numbers))
        finally:
            self._folder, logger.disabled = outer, was_disabled

    def _select(self, stack: np.ndarray, index: tf.Tensor) -> tf.Tensor:
        """`stack[index]`, from as few stored bytes as hold it exactly."""
        low, high = stack.min(), stack.max()
        if stack.size > 256 and (low == 0 or high == -low) and ((stack == low) | (stack == high)).all():
            # A mask or signs: each byte serves eight draws.
            packed = np.packbits(stack == high, 0, bitorder="little")
            byte = tf.gather(
                packed, tf.gather(np.arange(len(stack), dtype=np.int32) // 8, index) + self._zero
            )
            shift = tf.gather(0.5 ** (np.arange(len(stack), dtype=np.float32) % 8), index)
            shifted = tf.floor(tf.cast(byte, tf.float32) * shift)
            bit = shifted - 2 * tf.floor(shifted * 0.5)
            return tf.cast(bit * (float(high) - float(low)) + float(low), stack.dtype)
        for period in range(2, len(stack) // 2 + 1):  # What belongs to a member, such as its bias, repeats.
            if stack.size > 256 and np.array_equal(stack[period:], stack[:-period]):
                member = tf.gather(np.arange(len(stack), dtype=np.int32) % period, index)
                are_matrices = sum(size > 1 for size in stack.shape[1:]) > 1
                with tf.name_scope(KERNEL_SCOPE if are_matrices else "member"):
                    return tf.gather(stack[:period], member + self._zero)
        return tf.gather(stack, index)
