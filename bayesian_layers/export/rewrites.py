"""Operations that the converters lack or get wrong, in terms of those that they have.

Each function takes the arguments of the operation's function in `tf.raw_ops`.
"""

import dataclasses
import functools
import itertools
import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.export import NotPortable, cpu_operations
from bayesian_layers.export.folding import Runtime
from bayesian_layers.export.special_functions import (
    acos,
    betainc,
    erfc,
    expm1,
    igamma,
    lgamma,
    log1p,
    softplus,
)


def triangular_solve(matrix: tf.Tensor, rhs: tf.Tensor, **options: Any) -> tf.Tensor:
    """The inverse is a constant, unless the inputs affect the matrix."""
    if matrix.op.type != "Const":
        raise NotPortable("It solves a linear system whose matrix depends on the inputs or the draw.")
    identity = tf.eye(matrix.shape[-1], dtype=matrix.dtype)
    return tf.linalg.triangular_solve(matrix, identity, **options) @ rhs


def einsum(inputs: list[tf.Tensor], equation: bytes) -> tf.Tensor:
    """With letters for each `...`, which tf2onnx cannot read."""
    text = equation.decode()
    terms, result = text.split("->")[0].split(","), text.split("->")[1]
    counts = [len(x.shape) - len(term.replace("...", "")) for x, term in zip(inputs, terms, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in text)[: max(counts)]
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, counts, strict=True)]
    return tf.raw_ops.Einsum(inputs=inputs, equation=f"{','.join(terms)}->{result.replace('...', spare)}")


def strided_slice(input: tf.Tensor, **options: Any) -> tf.Tensor:
    """`x[..., None]` as a reshaping, which LiteRT has for every type and rank."""
    new, ellipsis, count = options["new_axis_mask"], options["ellipsis_mask"], options["begin"].shape[0]
    kept = new | ellipsis | (options["begin_mask"] & options["end_mask"] & ~options["shrink_axis_mask"])
    if not new or kept != 2**count - 1 or np.any(tf.get_static_value(options["strides"]) != 1):
        return tf.raw_ops.StridedSlice(input=input, **options)
    places = [place for place in range(count) if new >> place & 1]
    rank = len(input.shape) + len(places)
    for place in places:
        input = tf.expand_dims(input, rank - count + place if 0 < ellipsis < 1 << place else place)
    return input


def concat(values: list[tf.Tensor], axis: tf.Tensor) -> tf.Tensor:
    """Without the empty parts, since LiteRT crashes in some operations that would make them."""
    return tf.concat([part for part in values if 0 not in part.shape] or values, axis)


def concat_offset(concat_dim: tf.Tensor, shape: list[tf.Tensor]) -> list[tf.Tensor]:
    along = tf.one_hot(concat_dim % shape[0].shape[0], shape[0].shape[0], dtype=shape[0].dtype)
    return list(itertools.accumulate((along * sizes for sizes in shape[:-1]), initial=0 * along))


def broadcast_args(s0: tf.Tensor, s1: tf.Tensor) -> tf.Tensor:
    rank = max(s0.shape[0], s1.shape[0])
    s0, s1 = (tf.pad(s, [[rank - s.shape[0], 0]], constant_values=1) for s in (s0, s1))
    return tf.where(tf.equal(s0, 1), s1, s0)


def bitcast(input: tf.Tensor, type: tf.DType) -> tf.Tensor:
    """Between integers a cast keeps the bits, and unlike a bitcast it can be batched."""
    return tf.cast(input, type) if input.dtype.is_integer and type.is_integer else tf.bitcast(input, type)


def bitcast_by_arithmetic(input: tf.Tensor, type: tf.DType) -> tf.Tensor:
    """ONNX has no bitcast, so a float's sign, exponent and mantissa are worked out."""
    if (input.dtype, type) != (tf.float32, tf.uint32):
        return bitcast(input, type)
    size, powers = tf.abs(input), np.array([0, *2.0 ** np.arange(-126, 128), math.inf], np.float32)
    guess = tf.cast(tf.floor(tf.math.log(tf.maximum(size, powers[1])) / math.log(2) + 127.5), tf.int32)
    guess = tf.minimum(tf.maximum(guess, 1), 255)  # It is the exponent, or one more.
    exponent = tf.maximum(guess - tf.cast(size < tf.gather(powers, guess), tf.int32), 1)
    bits = (exponent - 1) * 2**23 + tf.cast(size / tf.gather(powers, exponent) * 2.0**23, tf.int32)
    return tf.cast(bits, tf.uint32) + tf.cast((input < 0) | (1 / input < 0), tf.uint32) * 2**31


def wrapping_sum(input: tf.Tensor, axis: tf.Tensor, keep_dims: bool) -> tf.Tensor:
    """A hash relies on int32 sums that wrap around, and ONNX Runtime's do not."""
    wide = tf.cast(input, tf.int64) if input.dtype == tf.int32 else input
    return tf.cast(tf.reduce_sum(wide, axis, keep_dims), input.dtype)


def xlogy(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return x * tf.math.log(tf.where(tf.equal(x, 0), tf.constant(1, y.dtype), y))


def _unless_zero(y: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(y, 0), tf.constant(0, y.dtype), values)


def multiply(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """LiteRT's converter turns a product with a constant of zeros into a batch of no rows."""
    for factor, other in (x, y), (y, x):
        if factor.op.type == "Const" and not np.any(tf.get_static_value(factor)):
            return tf.zeros_like(other) + factor
    return x * y


def _plain_scalars(operation: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """LiteRT's converter fails if a constant of shape `[1]` is added before a dense layer."""

    def plain(value: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        is_scalar = value.op.type == "Const" and value.shape.num_elements() == 1
        fits = other.op.type != "Const" and len(value.shape) <= len(other.shape)
        return tf.constant(np.reshape(tf.get_static_value(value), [])) if is_scalar and fits else value

    return lambda x, y: operation(plain(x, y), plain(y, x))


def diagonal(input: tf.Tensor, k: tf.Tensor, **options: Any) -> tf.Tensor:
    rows, columns = input.shape[-2:]
    if rows is None or rows != columns or np.any(tf.get_static_value(k) != 0):
        return tf.raw_ops.MatrixDiagPartV3(input=input, k=k, **options)
    return tf.reduce_sum(tf.where(np.eye(rows, dtype=bool), input, tf.constant(0, input.dtype)), -1)


def select(condition: tf.Tensor, t: tf.Tensor, e: tf.Tensor) -> tf.Tensor:
    """ONNX Runtime cannot choose between Booleans."""
    return (condition & t) | (~condition & e) if t.dtype == tf.bool else tf.where(condition, t, e)


def resize(
    images: tf.Tensor, size: tf.Tensor, scale: tf.Tensor, translation: tf.Tensor, **options: Any
) -> Any:
    """Between fixed sizes it is two products. Each matrix is what the operation makes of an identity."""
    settings = [tf.get_static_value(part) for part in (size, scale, translation)]
    if any(part is None for part in settings) or not images.shape[1:].is_fully_defined():
        raise NotPortable("It resizes images of any size. Fix their size, as with `input_signature`.")
    for old, new, factor, shift in zip(images.shape[1:3], *settings, strict=True):
        with tf.init_scope():
            along = {"size": [new, old], "scale": [factor, 1], "translation": [shift, 0]}
            matrix = tf.raw_ops.ScaleAndTranslate(images=tf.eye(old)[None, ..., None], **along, **options)
            matrix = matrix.numpy()[0, ..., 0].T
        images = tf.matmul(tf.transpose(tf.cast(images, tf.float32), [0, 2, 3, 1]), matrix)
        images = tf.transpose(images, [0, 1, 3, 2])
    return images


@dataclasses.dataclass
class _TensorList:
    """A `TensorList`, in which a loop that is being unrolled keeps its steps' inputs or outputs."""

    tensors: dict[int, tf.Tensor]


def _place(index: tf.Tensor) -> int:
    if (place := tf.get_static_value(index)) is None:
        raise NotPortable("It keeps a list of tensors whose use depends on the inputs.")
    return int(place)


def _list_from_tensor(tensor: tf.Tensor, **_: Any) -> _TensorList:
    if tensor.shape[0] is None:
        raise NotPortable(
            "It loops over an axis of no fixed size. For a recurrent layer, fix the sequence's length in "
            "`keras.Input` or with `input_signature`."
        )
    return _TensorList({place: tf.gather(tensor, place) for place in range(tensor.shape[0])})


def _stacked(input_handle: _TensorList, **_: Any) -> tf.Tensor:
    return tf.stack([tensor for _, tensor in sorted(input_handle.tensors.items())])


_BOTH: dict[str, Callable[..., Any]] = {
    **cpu_operations.REWRITES,
    "Conv2D": functools.partial(cpu_operations.channels_last, tf.raw_ops.Conv2D),  # Both have groups in 2-D.
    "Log1p": log1p,
    "Expm1": expm1,
    "Erfc": erfc,
    "Acos": acos,
    "Lgamma": lgamma,
    "Igamma": igamma,
    "Igammac": lambda a, x: 1 - igamma(a, x),
    "Betainc": betainc,
    "MatrixTriangularSolve": triangular_solve,
    "Einsum": einsum,
    "ScaleAndTranslate": resize,
    "StridedSlice": strided_slice,
    "ConcatV2": concat,
    "ConcatOffset": concat_offset,
    "ShapeN": lambda input, out_type: [tf.shape(part, out_type) for part in input],
    "Xlogy": xlogy,
    "MulNoNan": lambda x, y: _unless_zero(y, x * y),
    "DivNoNan": lambda x, y: _unless_zero(y, x / y),
    "Reciprocal": lambda x: 1 / x,
    "IsFinite": lambda x: tf.abs(x) < math.inf,
    "IsInf": lambda x: tf.equal(tf.abs(x), math.inf),
    "ReluGrad": lambda gradients, features: gradients * tf.cast(features > 0, gradients.dtype),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "TensorListFromTensor": _list_from_tensor,
    "TensorListReserve": lambda **_: _TensorList({}),
    "TensorListGetItem": lambda input_handle, index, **_: input_handle.tensors[_place(index)],
    "TensorListSetItem": lambda input_handle, index, item, **_: _TensorList(
        input_handle.tensors | {_place(index): item}
    ),
    "TensorListStack": _stacked,
}

_LITERT: dict[str, Callable[..., Any]] = {
    "AddV2": _plain_scalars(tf.add),
    "Bitcast": bitcast,
    "Erf": lambda x: 1 - erfc(x),
    "MatrixDiagPartV3": diagonal,
    "Mul": _plain_scalars(multiply),
    "Softplus": softplus,
    "Sub": _plain_scalars(tf.subtract),
}
_ONNX: dict[str, Callable[..., Any]] = {
    "Bitcast": bitcast_by_arithmetic,
    "BroadcastArgs": broadcast_args,
    "SelectV2": select,
    "Sum": wrapping_sum,
}

LITERT = Runtime(_BOTH | _LITERT, missing_dtypes=(tf.float16, tf.bfloat16, tf.float64))
ONNX = Runtime(_BOTH | _ONNX, missing_dtypes=(tf.float16, tf.bfloat16))
