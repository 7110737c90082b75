"""Operations that the converters lack or get wrong, in terms of those that they have.

Each function takes the arguments of the operation's function in `tf.raw_ops`.
"""

import dataclasses
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from bayesian_layers.export import NotPortable
from bayesian_layers.export.folding import Dialect

_NEAR_ZERO = 0.1  # Within it, seven terms of a series are exact in float32.


def _polynomial(coefficients: Sequence[float], x: tf.Tensor) -> tf.Tensor:
    """The constant term comes first."""
    total: Any = float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + float(coefficient)
    return total


def log1p(x: tf.Tensor) -> tf.Tensor:
    series = x * _polynomial([(-1) ** k / (k + 1) for k in range(7)], x)
    return tf.where(tf.abs(x) < _NEAR_ZERO, series, tf.math.log(1 + x))


def expm1(x: tf.Tensor) -> tf.Tensor:
    series = x * _polynomial([1 / math.factorial(k + 1) for k in range(5)], x)
    return tf.where(tf.abs(x) < _NEAR_ZERO, series, tf.exp(x) - 1)


def softplus(features: tf.Tensor) -> tf.Tensor:
    """LiteRT's own log(1 + exp(x)) overflows above 88, and is 0 below -17."""
    return tf.maximum(features, 0) + log1p(tf.exp(-tf.abs(features)))


def _interpolated(function: Callable[..., Any], degree: int, x: tf.Tensor) -> tf.Tensor:
    """A smooth function on [0, 1], by the polynomial that meets it at Chebyshev's points."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (0, 1))
    return _polynomial(np.polynomial.chebyshev.cheb2poly(series.coef), 2 * x - 1)


def erfc(x: tf.Tensor) -> tf.Tensor:
    """erfc(z) = t · exp(p(t) - z²) for z ≥ 0, where t = 2 / (2 + z) and p is smooth."""
    t = 2 / (2 + tf.abs(x))
    tail = t * tf.exp(_interpolated(lambda t: np.log(scipy.special.erfcx(2 / t - 2) / t), 10, t) - x * x)
    return tf.where(x < 0, 2 - tail, tail)


def acos(x: tf.Tensor) -> tf.Tensor:
    """acos(z) = sqrt(1 - z) · p(z) for z ≥ 0, where p is smooth."""
    size = tf.abs(x)
    angle = tf.sqrt(1 - size) * _interpolated(lambda z: np.arccos(z) / np.sqrt(1 - z), 16, size)
    return tf.where(x < 0, math.pi - angle, angle)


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


def concat_offset(concat_dim: tf.Tensor, shape: list[tf.Tensor]) -> list[tf.Tensor]:
    along = tf.one_hot(concat_dim % shape[0].shape[0], shape[0].shape[0], dtype=shape[0].dtype)
    return list(itertools.accumulate((along * sizes for sizes in shape[:-1]), initial=0 * along))


def broadcast_args(s0: tf.Tensor, s1: tf.Tensor) -> tf.Tensor:
    rank = max(s0.shape[0], s1.shape[0])
    s0, s1 = (tf.pad(s, [[rank - s.shape[0], 0]], constant_values=1) for s in (s0, s1))
    return tf.where(tf.equal(s0, 1), s1, s0)


def is_nan(x: tf.Tensor) -> tf.Tensor:
    return ~(tf.abs(x) <= math.inf)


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


def select(condition: tf.Tensor, t: tf.Tensor, e: tf.Tensor) -> tf.Tensor:
    """ONNX Runtime cannot choose between Booleans."""
    return (condition & t) | (~condition & e) if t.dtype == tf.bool else tf.where(condition, t, e)


@dataclasses.dataclass
class _Items:
    """A `TensorList`, in which a loop that is being unrolled keeps its steps' inputs or outputs."""

    tensors: dict[int, tf.Tensor]


def _place(index: tf.Tensor) -> int:
    if (place := tf.get_static_value(index)) is None:
        raise NotPortable("It keeps a list of tensors whose use depends on the inputs.")
    return int(place)


def _items_of(tensor: tf.Tensor, **_: Any) -> _Items:
    if tensor.shape[0] is None:
        raise NotPortable(
            "It loops over an axis of no fixed size. For a recurrent layer, fix the sequence's length in "
            "`keras.Input` or with `input_signature`."
        )
    return _Items({place: tf.gather(tensor, place) for place in range(tensor.shape[0])})


def _stacked(input_handle: _Items, **_: Any) -> tf.Tensor:
    return tf.stack([tensor for _, tensor in sorted(input_handle.tensors.items())])


_BOTH: dict[str, Callable[..., Any]] = {
    "Log1p": log1p,
    "Expm1": expm1,
    "Erfc": erfc,
    "Acos": acos,
    "MatrixTriangularSolve": triangular_solve,
    "Einsum": einsum,
    "StridedSlice": strided_slice,
    "ConcatOffset": concat_offset,
    "ShapeN": lambda input, out_type: [tf.shape(part, out_type) for part in input],
    "Bitcast": lambda input, type: tf.cast(input, type),  # Of a dropout mask's hashes, which fit both types.
    "Xlogy": xlogy,
    "MulNoNan": lambda x, y: _unless_zero(y, x * y),
    "DivNoNan": lambda x, y: _unless_zero(y, x / y),
    "Reciprocal": lambda x: 1 / x,
    "IsFinite": lambda x: tf.abs(x) < math.inf,
    "IsInf": lambda x: tf.equal(tf.abs(x), math.inf),
    "ReluGrad": lambda gradients, features: gradients * tf.cast(features > 0, gradients.dtype),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "TensorListFromTensor": _items_of,
    "TensorListReserve": lambda **_: _Items({}),
    "TensorListGetItem": lambda input_handle, index, **_: input_handle.tensors[_place(index)],
    "TensorListSetItem": lambda input_handle, index, item, **_: _Items(
        input_handle.tensors | {_place(index): item}
    ),
    "TensorListStack": _stacked,
}

LITERT = Dialect(
    _BOTH | {"Mul": multiply, "Softplus": softplus, "IsNan": is_nan, "Erf": lambda x: 1 - erfc(x)},
    narrowed=(tf.float16, tf.bfloat16, tf.float64),
)
ONNX = Dialect(
    _BOTH | {"SelectV2": select, "BroadcastArgs": broadcast_args}, narrowed=(tf.float16, tf.bfloat16)
)
