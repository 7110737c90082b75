"""Stores a LiteRT model's kernels in fewer bytes. All else, and all the arithmetic, stays in float32.

The converter's own quantization would also round scales, offsets and thresholds, which may lie beyond
float16's range, and the activations, whose columns may be in different units.
"""

import collections
import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bayesian_layers.export.folding import KERNEL_SCOPE

_OPERATORS, _TYPES = schema.BuiltinOperator, schema.TensorType
# For each operator that has a kernel: its place among the inputs, and its axis of output channels.
_KERNELS = {
    _OPERATORS.FULLY_CONNECTED: (1, 0),
    _OPERATORS.CONV_2D: (1, 0),
    _OPERATORS.DEPTHWISE_CONV_2D: (1, -1),
    _OPERATORS.TRANSPOSE_CONV: (1, 0),
    _OPERATORS.CONV_3D: (1, -1),
    _OPERATORS.CONV_3D_TRANSPOSE: (1, -2),
    _OPERATORS.BATCH_MATMUL: (1, -1),
    _OPERATORS.GATHER: (0, 0),
}
_FEWEST = {"float16": 256, "int8": 1024}  # A smaller kernel would save next to nothing.
_WEAKEST_INPUT = 1 / 30  # Weights that much smaller than the others are rounded by a tenth.
_PER_CHANNEL_VERSION = 5  # Of the operator DEQUANTIZE.


def quantize_kernels(model: schema.ModelT, kind: str) -> None:
    """Puts an operator that restores each kernel in front of the graph. A runtime runs those only once."""
    graph = model.subgraphs[model.signatureDefs[0].subgraphIndex]
    shared: dict[tuple[int, int], int] = {}  # Tensors that are views of one buffer keep sharing it.
    restorers, first, frequencies = [], _first_kernels(model, graph), _frequencies(model, graph)
    for place, axis in _kernels_in(model, graph).items():
        kernel = graph.tensors[place]
        values = np.frombuffer(bytes(model.buffers[kernel.buffer].data), np.float32).reshape(kernel.shape)
        stored = copy.copy(kernel)
        if kind == "int8" and place not in frequencies and _fits_int8(values, axis, is_first=place in first):
            small, stored.type = _as_int8(values, axis % values.ndim, stored), _TYPES.INT8
        elif values.size >= _FEWEST["float16"] and _fits_float16(values):
            small, stored.type = values.astype(np.float16), _TYPES.FLOAT16
        else:
            continue
        key = (kernel.buffer, hash(small.tobytes()))
        if key not in shared:
            shared[key] = len(model.buffers)
            model.buffers.append(schema.BufferT(np.frombuffer(small.tobytes(), np.uint8)))
        stored.buffer, kernel.buffer = shared[key], 0
        restorers.append(schema.OperatorT(len(model.operatorCodes), [len(graph.tensors)], [place]))
        graph.tensors.append(stored)
    if restorers:
        code = _OPERATORS.DEQUANTIZE
        model.operatorCodes.append(schema.OperatorCodeT(code, None, _PER_CHANNEL_VERSION, code))
        graph.operators[:0] = restorers
    used = {tensor.buffer for one in model.subgraphs for tensor in one.tensors}
    for old, _ in shared:
        if old not in used:
            model.buffers[old].data = None


def _kernels_in(model: schema.ModelT, graph: schema.SubGraphT) -> dict[int, int]:
    """The constants that only the network's products read, each with its axis of output channels."""
    axes: dict[int, list[int | None]] = collections.defaultdict(list)
    for operator in graph.operators:
        place, axis = _KERNELS.get(model.operatorCodes[operator.opcodeIndex].builtinCode, (None, 0))
        if getattr(operator.builtinOptions, "adjY", False):
            axis = -2
        for position, tensor in enumerate(operator.inputs):
            axes[tensor].append(axis if position == place and _has_kernel(graph, operator) else None)
    return {
        place: axis
        for place, (axis, *others) in axes.items()
        if axis is not None and None not in others and _is_constant(model, graph.tensors[place])
    }


def _first_kernels(model: schema.ModelT, graph: schema.SubGraphT) -> set[int]:
    """Those of the dense layers that come after no other kernel, and so may read columns in any units."""
    first, later = set(), set[int]()
    for operator in graph.operators:
        code, is_later = (
            model.operatorCodes[operator.opcodeIndex].builtinCode,
            bool(later & {*operator.inputs}),
        )
        if code == _OPERATORS.FULLY_CONNECTED and not is_later:
            first.add(operator.inputs[1])
        if is_later or _has_kernel(graph, operator):
            later.update(operator.outputs)
    return first


def _frequencies(model: schema.ModelT, graph: schema.SubGraphT) -> set[int]:
    """The kernels that a cosine follows. To a GP head, features from rounded ones would look unfamiliar."""
    found, phases = set(), set[int]()
    for operator in reversed(graph.operators):
        code = model.operatorCodes[operator.opcodeIndex].builtinCode
        is_phase = bool(phases & {*operator.outputs})
        if is_phase and code in _KERNELS and _has_kernel(graph, operator):
            found.add(operator.inputs[_KERNELS[code][0]])
        elif is_phase or code in (_OPERATORS.COS, _OPERATORS.SIN):
            phases.update(operator.inputs)
    return found


def _has_kernel(graph: schema.SubGraphT, operator: schema.OperatorT) -> bool:
    return KERNEL_SCOPE.encode() in graph.tensors[operator.outputs[0]].name


def _is_constant(model: schema.ModelT, tensor: Any) -> bool:
    is_matrix = tensor.type == _TYPES.FLOAT32 and tensor.shape is not None and len(tensor.shape) > 1
    return is_matrix and model.buffers[tensor.buffer].data is not None


def _fits_int8(values: np.ndarray, axis: int, *, is_first: bool) -> bool:
    width = values.shape[-1]
    if values.size < max(_FEWEST["int8"], 16 * values.shape[axis]):
        return False
    # The triangular root of a covariance, or a block that ends at its diagonal: its products nearly cancel.
    if values.size % width**2 == 0 or (values.ndim == 2 and 1 < len(values) < width):
        side = width if values.size % width**2 == 0 else len(values)
        squares = values[..., -side:].reshape(-1, side, side)
        if not (np.tril(squares, -1).any() and np.triu(squares, 1).any()):
            return False
    # A column of large numbers has small weights, which would round to nothing.
    sizes = np.linalg.norm(values, axis=0)
    return not is_first or sizes.min() >= _WEAKEST_INPUT * sizes.max()


def _fits_float16(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        errors = values.astype(np.float16).astype(np.float64) - values
    return bool(np.linalg.norm(errors) <= 1e-3 * np.linalg.norm(values))


def _as_int8(values: np.ndarray, axis: int, tensor: Any) -> np.ndarray:
    """Rounds each output channel on a scale of its own, and gives `tensor` those scales."""
    largest = np.abs(values).max(tuple(set(range(values.ndim)) - {axis}), keepdims=True)
    scales = np.maximum(largest / 127, 1e-30)
    tensor.quantization = schema.QuantizationParametersT(
        scale=scales.ravel(), zeroPoint=np.zeros(scales.size, np.int64), quantizedDimension=axis
    )
    return np.round(values / scales).astype(np.int8)
