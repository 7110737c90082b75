"""A LiteRT (TensorFlow Lite) file of built-in operations, for phones and small devices."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import BufferT
from ai_edge_litert.tools import flatbuffer_utils

from bayesian_layers.export import NotPortable
from bayesian_layers.export.frozen_graph import FrozenGraph
from bayesian_layers.export.quantization import quantize_kernels
from bayesian_layers.export.rewrites import LITERT as RUNTIME

__all__ = ["RUNTIME", "convert", "load"]


def convert(frozen: FrozenGraph, quantize: str | None) -> bytes:
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [frozen.function.get_concrete_function()], tf.Module()
    )
    converter.canonicalizing_inf_as_min_max_float = False  # An unbounded interval ends at infinity.
    try:
        content = converter.convert()
    except Exception as error:  # `ConverterError` is not public.
        if missing := sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error)))):
            raise NotPortable(f"LiteRT has no built-in operation for {', '.join(missing)}.") from error
        reason = str(error).split("error: ", 1)[-1].partition("\n")[0]
        raise NotPortable(f"LiteRT's converter failed: {reason}. Try format='onnx'.") from error
    model = flatbuffer_utils.read_model_from_bytearray(content)
    if quantize:
        quantize_kernels(model, quantize)
    _rename(model, {spec.name.encode(): name for spec, name in zip(frozen.specs, frozen.names, strict=True)})
    model.buffers = [_AlignedBuffer(buffer.data) for buffer in model.buffers]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


class _AlignedBuffer(BufferT):
    """The runtime maps a constant from the file, without a copy, only if it starts at a multiple of 16."""

    def Pack(self, builder: Any) -> Any:
        builder.Prep(16, 0 if self.data is None else len(self.data))
        return super().Pack(builder)


def _rename(model: Any, names: dict[bytes, str]) -> None:
    """Gives the inputs their own names, which TensorFlow may not allow in a graph."""
    (signature,) = model.signatureDefs
    for entry in signature.inputs:
        entry.name = names[entry.name]
    for graph in model.subgraphs:  # The converter's names take kilobytes, and tell a user nothing.
        for place, tensor in enumerate(graph.tensors):
            tensor.name = str(place)
    tensors = model.subgraphs[signature.subgraphIndex].tensors
    for entry in (*signature.inputs, *signature.outputs):  # For callers that do not use the signature.
        tensors[entry.tensorIndex].name = entry.name


def load(content: bytes) -> Callable[[dict[str, np.ndarray]], dict[str, Any]]:
    runner = Interpreter(model_content=content).get_signature_runner()
    return lambda inputs: runner(**inputs)
