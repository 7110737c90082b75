"""A stateless SavedModel for TF Serving."""

import os
import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from bayesian_layers._draws.hoisting import LOOP
from bayesian_layers._files import atomic_path, exists, names_in
from bayesian_layers._inputs.signature import zero_row
from bayesian_layers.export import Servable
from bayesian_layers.export.without_xla import remove_xla

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


def require_free(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raises if an export to `path` would replace anything but an earlier export that may be replaced."""
    names = names_in(path)
    occupied = exists(path) if names is None else bool(names)
    if occupied and not (overwrite and _is_export(set(names or ()))):
        raise FileExistsError(
            f"'{path}' exists. Use a new version's folder; `overwrite=True` replaces an earlier export."
        )


def _is_export(names: set[str]) -> bool:
    """Whether a folder's entries are those of an export, or of one that a kill left without its graph."""
    parts = {"assets", "assets.extra", "fingerprint.pb", "variables"}
    return "saved_model.pb" in names or ("assets.extra" in names and names <= parts)


class _TensorSlot(tf.saved_model.experimental.TrackableResource):
    """Room for one tensor, saved empty. A bare variable of no fixed shape would fail Keras's `TFSMLayer`."""

    def __init__(self, shape: tf.TensorShape) -> None:
        super().__init__()
        self._shape, self._name = tuple(shape), uuid.uuid4().hex
        self.variable = tf.Variable([], trainable=False, shape=tf.TensorShape(None))
        self.handle = self.resource_handle  # Made now, and not inside the first function that reads it.

    def _create_resource(self) -> tf.Tensor:
        if tf.inside_function():  # For Python's loader, which frees a variable, and never a named resource.
            return tf.identity(self.variable.handle)
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=self._shape, shared_name=self._name)

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.float32)
        return tf.ensure_shape(value, self._shape)


class DrawsAtLoad(_TensorSlot):
    """Tensors that the loader computes once, as it fills a lookup table.

    Args:
        prepare: returns them, in any structure.
    """

    def __init__(self, prepare: Callable[[], Any]) -> None:
        super().__init__(tf.TensorShape([]))  # The loader asks for a resource; nothing uses this one.
        traced = tf.function(prepare, autograph=False).get_concrete_function()
        self.stores = [_TensorSlot(like.shape) for like in tf.nest.flatten(traced.structured_outputs)]

        def read_all() -> Any:
            return tf.nest.pack_sequence_as(traced.structured_outputs, [s.read() for s in self.stores])

        self.read_all, self._prepare = read_all, lambda: traced()  # As closures, they are not saved.

    def _initialize(self) -> None:
        for store, value in zip(self.stores, tf.nest.flatten(self._prepare()), strict=True):
            tf.raw_ops.AssignVariableOp(resource=store.handle, value=value)


def write_saved_model(
    model: keras.Model, path: str | os.PathLike[str], servable: Servable, preprocessors: Mapping[str, Any]
) -> None:
    """Writes `servable` as `serving_default`, and behind each preprocessor under that one's name."""
    drawn = servable.prepare and DrawsAtLoad(servable.prepare)

    def serve(inputs: Any) -> dict[str, tf.Tensor]:
        return servable.serve(inputs, drawn and drawn.read_all(), LOOP)

    spec, names = _with_graph_names(servable.spec)
    module = tf.Module()
    module.weights = [variable.value for variable in model.weights]
    module.drawn = drawn and [(store, store.variable) for store in (*drawn.stores, drawn)]
    resources = tf.saved_model.experimental.TrackableResource
    module.tables = [
        item for item in tf.train.TrackableView(model).descendants() if isinstance(item, resources)
    ]
    module.serve = tf.function(serve, input_signature=[spec], autograph=False)
    signatures = {"serving_default": module.serve.get_concrete_function()}

    def after(first: Any) -> Any:
        function = tf.function(lambda *raw: module.serve(first(*raw)), first.input_signature, autograph=False)
        return function.get_concrete_function()

    signatures |= {name: after(preprocessor) for name, preprocessor in preprocessors.items()}
    module.preprocessors = dict(preprocessors)
    with atomic_path(path) as folder:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, str(folder), signatures, options)
        _edit_graph(folder / "saved_model.pb", names)
        # Only a loader fills `drawn`, so the trial of a request makes its own draws.
        trial = tf.function(lambda x: servable.serve(x, None, LOOP), [spec], autograph=False)
        requests = _warmup_requests(
            trial if drawn else module.serve, servable.spec, preprocessors, signatures
        )
        _write_warmup(folder / WARMUP_FILE, requests)


def _with_graph_names(spec: Any) -> tuple[Any, dict[str, str]]:
    """The specs under names that a graph allows; and for each name that had to change, the user's own."""
    specs, names = [], {}
    for place, one in enumerate(tf.nest.flatten(spec)):
        name = one.name
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            name = f"input_{place}_{re.sub('[^A-Za-z0-9]', '_', name)}"
            names[name] = one.name
        specs.append(tf.TensorSpec(one.shape, one.dtype, name))
    return tf.nest.pack_sequence_as(spec, specs), names


def _edit_graph(path: Path, names: Mapping[str, str]) -> None:
    from tensorflow.core.protobuf import saved_model_pb2

    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    (graph,) = saved.meta_graphs
    remove_xla(graph.graph_def.library)
    _restore_names(graph, names)
    path.write_bytes(saved.SerializeToString())


def _restore_names(graph: Any, names: Mapping[str, str]) -> None:
    """A request's keys may be any text, so they become the user's names, for TF Serving and for Python."""
    inputs = graph.signature_def["serving_default"].inputs
    for old, new in names.items():
        inputs[new].CopyFrom(inputs[old])
        del inputs[old]
    for node in graph.object_graph_def.nodes:
        if keywords := node.bare_concrete_function.argument_keywords:
            keywords[:] = [names.get(keyword, keyword) for keyword in keywords]


def _warmup_requests(
    serve: Any, spec: Any, preprocessors: Mapping[str, Any], signatures: Mapping[str, Any]
) -> dict[str, Any]:
    """The inputs of each signature that answers a row of zeros. TF Serving fails to load if one does not."""
    requests = {}
    for name, function in signatures.items():
        first = preprocessors.get(name)
        try:
            rows = tf.nest.map_structure(zero_row, first.input_signature if first else spec)
            serve(first(*rows) if first else rows)
        except tf.errors.OpError:
            continue
        requests[name] = function.structured_input_signature if first else spec
    return requests


def _write_warmup(path: Path, requests: Mapping[str, Any]) -> None:
    """What TF Serving replays before it takes traffic."""
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for name, specs in requests.items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = name
            for spec in tf.nest.flatten(specs):
                request.inputs[spec.name].CopyFrom(tf.make_tensor_proto(zero_row(spec).numpy(), spec.dtype))
            writer.write(log.SerializeToString())
