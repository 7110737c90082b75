"""An ONNX file of standard operators."""

import collections
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import tf2onnx

from bayesian_layers.export import NotPortable
from bayesian_layers.export.frozen_graph import FrozenGraph
from bayesian_layers.export.rewrites import ONNX as RUNTIME

__all__ = ["RUNTIME", "convert", "load"]

OPSET = 19  # The first that compares strings. tf2onnx writes 18, all of whose operators stay as they are.

# tf2onnx would choose by multiplying, which lets a NaN through, and cast the others' arguments.
_AS_THEY_ARE = {"SelectV2": "Where", "Equal": "Equal", "Log": "Log", "Maximum": "Max", "Minimum": "Min"}


def convert(frozen: FrozenGraph, quantize: None) -> bytes:
    try:
        with _without_backups():
            model = _converted(frozen)
    except Exception:  # With its backups, tf2onnx goes on past an optimizer that fails.
        model = _converted(frozen)
    (standard,) = (opset for opset in model.opset_import if not opset.domain)
    standard.version, model.ir_version = OPSET, onnx.IR_VERSION_2023_5_5
    if missing := sorted({node.op_type for node in _nodes(model.graph) if not onnx.defs.has(node.op_type)}):
        raise NotPortable(f"ONNX has no operator for {', '.join(missing)}.")
    names = {spec.name: name for spec, name in zip(frozen.specs, frozen.names, strict=True)}
    if shared := sorted(set(frozen.names) & {output.name for output in model.graph.output}):
        raise NotPortable(f"An input and an output cannot both be named '{shared[0]}'. Rename the input.")
    for node in _nodes(model.graph):
        node.input[:] = [names.get(name, name) for name in node.input]
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    _keep_shared_products(model.graph)
    content = model.SerializeToString()
    try:
        load(content)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise NotPortable(f"ONNX Runtime cannot load it: {error}") from error
    return content


def _converted(frozen: FrozenGraph) -> onnx.ModelProto:
    handlers = {kind: (lambda *_: None, [operator]) for kind, operator in _AS_THEY_ARE.items()}
    return tf2onnx.convert.from_function(frozen.function, frozen.specs, 18, custom_op_handlers=handlers)[0]


def _without_backups() -> Any:
    """tf2onnx would copy the whole graph before each step of each optimizer, which takes most of its time."""
    return mock.patch.dict(os.environ, {tf2onnx.constants.ENV_TF2ONNX_CATCH_ERRORS: "FALSE"})


def _keep_shared_products(graph: onnx.GraphProto) -> None:
    """ONNX Runtime fuses a product with a scalar into the next MatMul, and may drop it for its other readers.

    So such a scalar becomes a vector.
    """
    constants, readers = {one.name: one for one in graph.initializer}, collections.defaultdict(list)
    for node in _nodes(graph):
        for name in node.input:
            readers[name].append(node)
    for node in (node for node in graph.node if node.op_type in ("Mul", "Div")):
        after = readers[node.output[0]]
        kernels = [constants.get(one.input[1]) for one in after if one.op_type == "MatMul"]
        width = next((kernel.dims[-2] for kernel in kernels if kernel and len(kernel.dims) > 1), 0)
        for place, name in enumerate(node.input if width and len(after) > 1 else ()):
            if name in constants and not constants[name].dims:
                node.input[place] = own = f"{node.output[0]}/factors"
                factors = np.full(width, onnx.numpy_helper.to_array(constants[name]))
                graph.initializer.append(onnx.numpy_helper.from_array(factors, own))
                readers[name].remove(node)
                if not readers[name]:
                    graph.initializer.remove(constants[name])


def _nodes(graph: Any) -> Iterator[Any]:
    """With those of its loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def load(content: bytes) -> Callable[[dict[str, np.ndarray]], dict[str, Any]]:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    keys = [output.name for output in session.get_outputs()]

    def run(inputs: dict[str, np.ndarray]) -> dict[str, Any]:
        decoded = np.frompyfunc(bytes.decode, 1, 1)
        inputs = {name: decoded(x) if x.dtype == object else x for name, x in inputs.items()}
        return dict(zip(keys, session.run(keys, inputs), strict=True))

    return run
