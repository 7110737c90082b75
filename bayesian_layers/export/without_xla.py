"""Edits a SavedModel's graph so that a CPU runs it with XLA off, as TF Serving does."""

import inspect
from typing import Any

import tensorflow as tf

from bayesian_layers.export import NotPortable
from bayesian_layers.export.cpu_operations import REWRITES, groups_of

_UNKNOWN = tf.TensorShape(None)


def remove_xla(library: Any) -> None:
    """Makes every function of a `FunctionDefLibrary` an ordinary one, of operations that a CPU has."""
    for function in list(library.function):
        function.attr.pop("_XlaMustCompile", None)
        shapes = _shapes_in(function)
        for node in function.node_def:
            node.attr.pop("_XlaMustCompile", None)
            if node.op.startswith(("Xla", "Cudnn", "PyFunc", "EagerPyFunc")):
                raise NotPortable(
                    f"'{node.name}' is a {node.op}, which TF Serving cannot run on a CPU. Write that layer "
                    "with `keras.ops` or ordinary TensorFlow operations."
                )
            if node.op in REWRITES:
                inputs = [shapes.get(name, _UNKNOWN) for name in node.input if not name.startswith("^")]
                if _needs_rewrite(node, inputs):
                    _replace_by_call(node, inputs, library)


def _shapes_in(function: Any) -> dict[str, tf.TensorShape]:
    """The shapes of the tensors that a function's nodes read, by the names under which they read them."""
    arguments = (argument.name for argument in function.signature.input_arg)
    found = dict(zip(arguments, _shape_list(function, "_input_shapes"), strict=False))
    outputs = {node.name: _shape_list(node, "_output_shapes") for node in function.node_def}
    for name in {name for node in function.node_def for name in node.input if ":" in name}:
        producer, _, place = name.split(":")
        if int(place) < len(outputs[producer]):
            found[name] = outputs[producer][int(place)]
    return {name: tf.TensorShape(shape) for name, shape in found.items()}


def _shape_list(holder: Any, attribute: str) -> Any:
    return holder.attr[attribute].list.shape if attribute in holder.attr else []


def _needs_rewrite(node: Any, shapes: list[tf.TensorShape]) -> bool:
    if node.op == "Mean":
        return node.attr["T"].type == tf.float16.as_datatype_enum
    if "data_format" in node.attr and node.attr["data_format"].s.startswith(b"NC"):
        return True
    return node.op in ("Conv2D", "Conv3D") and groups_of(*shapes) > 1


def _replace_by_call(node: Any, shapes: list[tf.TensorShape], library: Any) -> None:
    """Both a call and these operations name their result `output`, so its readers stay the same."""
    names = list(inspect.signature(getattr(tf.raw_ops, node.op)).parameters)
    options = {name: _value(node.attr[name]) for name in names if name in node.attr}
    if node.op != "Mean":
        options.setdefault("data_format", b"NDHWC" if "3D" in node.op else b"NHWC")
    floats, rewrite = tf.as_dtype(node.attr["T"].type), REWRITES[node.op]
    integers = next((node.attr[name].type for name in ("Tidx", "Tshape") if name in node.attr), tf.int32)
    specs = [
        tf.TensorSpec(shape, integers if name in ("axis", "input_sizes") else floats)
        for name, shape in zip(names, shapes, strict=False)
    ]

    def on_any_cpu(*inputs: tf.Tensor) -> tf.Tensor:
        return rewrite(**dict(zip(names, inputs, strict=False)), **options)

    definition = tf.function(on_any_cpu, autograph=False).get_concrete_function(*specs).function_def
    library.function.append(definition)
    for name in set(node.attr) - {"_output_shapes"}:
        del node.attr[name]
    node.op = "PartitionedCall"
    node.attr["f"].func.name = definition.signature.name
    node.attr["Tin"].list.type.extend(spec.dtype.as_datatype_enum for spec in specs)
    node.attr["Tout"].list.type.append(floats.as_datatype_enum)


def _value(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    return list(attribute.list.i) if kind == "list" else getattr(attribute, kind)
