"""A stateless SavedModel for TF Serving."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from keyword import iskeyword
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from bayesian_layers._draws.hoisting import LOOP
from bayesian_layers._files import exists, names_in
from bayesian_layers._inputs.signature import zero_row
from bayesian_layers.export import NotPortable, Servable
from bayesian_layers.export.without_xla import remove_xla

DEFAULT = "serving_default"
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
_INITIALIZER = "__saved_model_init_op"

Specs = list[tf.TensorSpec]
Run = Callable[[str, Mapping[str, np.ndarray]], dict[str, np.ndarray]]  # Takes a signature's name and inputs.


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


def write(
    model: keras.Model,
    folder: Path,
    servable: Servable,
    endpoints: Mapping[str, Any],
    preprocessors: Mapping[str, Any],
) -> dict[str, Specs]:
    """Writes a signature for each endpoint, and for each preprocessor in front of `serving_default`.

    Args:
        endpoints: each has a `spec`, and functions to apply `before` and `after` the `servable`.

    Returns:
        The inputs of each signature.
    """
    drawn = servable.prepare and DrawsAtLoad(servable.prepare)

    def serve(inputs: Any) -> dict[str, tf.Tensor]:
        return servable.serve(inputs, drawn and drawn.read_all(), LOOP)

    names: dict[str, str] = {}
    shared = tf.function(serve, input_signature=[_with_graph_names(servable.spec, names)], autograph=False)

    def function_of(endpoint: Any) -> Any:
        spec = _with_graph_names(endpoint.spec, names)
        return tf.function(
            lambda inputs: endpoint.after(shared(endpoint.before(inputs))), [spec], autograph=False
        )

    module = tf.Module()
    module.weights = [variable.value for variable in model.weights]
    module.drawn = drawn and [(store, store.variable) for store in (*drawn.stores, drawn)]
    resources = tf.saved_model.experimental.TrackableResource
    module.tables = [
        item for item in tf.train.TrackableView(model).descendants() if isinstance(item, resources)
    ]
    functions = {name: function_of(endpoint) for name, endpoint in endpoints.items()}
    module.serve = functions[DEFAULT]
    signatures = {name: function.get_concrete_function() for name, function in functions.items()}

    def after(first: Any) -> Any:
        function = tf.function(lambda *raw: module.serve(first(*raw)), first.input_signature, autograph=False)
        return function.get_concrete_function()

    signatures |= {name: after(preprocessor) for name, preprocessor in preprocessors.items()}
    module.preprocessors = dict(preprocessors)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), signatures, options)
    _edit_graph(folder / "saved_model.pb", names)
    inputs = {name: signatures[name].structured_input_signature for name in preprocessors}
    inputs = {name: endpoint.spec for name, endpoint in endpoints.items()} | inputs
    return {name: tf.nest.flatten(specs) for name, specs in inputs.items()}


def _with_graph_names(spec: Any, names: dict[str, str]) -> Any:
    """The specs under names that a graph allows. For each that has to change, `names` gets the user's own."""
    given, specs = tf.nest.flatten(spec), []
    in_lower_case = [one.name.lower() for one in given]  # A graph's names ignore case.
    for place, one in enumerate(given):
        name = one.name
        is_plain = re.fullmatch(r"(?!input_\d+_|self$)[A-Za-z]\w*", name, re.ASCII) and not iskeyword(name)
        if not is_plain or in_lower_case.count(name.lower()) > 1:
            name = f"input_{place}_{re.sub('[^A-Za-z0-9]', '_', name)}"
            names[name] = one.name
        specs.append(tf.TensorSpec(one.shape, one.dtype, name))
    return tf.nest.pack_sequence_as(spec, specs)


def _read(path: Path) -> Any:
    from tensorflow.core.protobuf import saved_model_pb2

    return saved_model_pb2.SavedModel.FromString(path.read_bytes())


def _edit_graph(path: Path, names: Mapping[str, str]) -> None:
    saved = _read(path)
    (graph,) = saved.meta_graphs
    remove_xla(graph.graph_def.library)
    for function in graph.graph_def.library.function:
        for node in (node for node in function.node_def if node.op == "IdentityN"):
            node.attr.pop("_gradient_op_type", None)  # Custom gradients are not saved. Loading would warn.
    _restore_names(graph, names)
    path.write_bytes(saved.SerializeToString())


def _restore_names(graph: Any, names: Mapping[str, str]) -> None:
    """A request's keys may be any text, so they become the user's names, for TF Serving and for Python."""
    for signature in graph.signature_def.values():
        for old in names.keys() & signature.inputs.keys():
            signature.inputs[names[old]].CopyFrom(signature.inputs[old])
            del signature.inputs[old]
    for node in graph.object_graph_def.nodes:
        if keywords := node.bare_concrete_function.argument_keywords:
            keywords[:] = [names.get(keyword, keyword) for keyword in keywords]


def input_specs(folder: Path) -> dict[str, dict[str, tf.TensorSpec]]:
    """Each signature's inputs by the keys of a request. Python's loader shows the graph's names instead."""
    return {
        name: {key: tf.TensorSpec(one.tensor_shape, one.dtype, key) for key, one in signature.inputs.items()}
        for name, signature in _read(folder / "saved_model.pb").meta_graphs[0].signature_def.items()
    }


@contextlib.contextmanager
def loaded(folder: Path) -> Iterator[Run]:
    """Opens an export as TF Serving does: its graph in a session on the CPU, with no Python objects."""
    (saved,) = _read(folder / "saved_model.pb").meta_graphs
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(saved.graph_def, name="")
    files = {one.tensor_info.name: str(folder / "assets" / one.filename) for one in saved.asset_file_def}
    weights = {saved.saver_def.filename_tensor_name: str(folder / "variables" / "variables")}
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0, "TPU": 0})
    with contextlib.closing(tf.compat.v1.Session(graph=graph, config=config)) as session:
        try:
            session.run(saved.saver_def.restore_op_name, weights | files)
            session.run(saved.signature_def[_INITIALIZER].outputs[_INITIALIZER].name, files)
        except tf.errors.OpError as error:
            raise NotPortable(f"The file does not load: {error.message}") from error

        def run(name: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            signature = saved.signature_def[name]
            fed = {info.name: inputs[key] for key, info in signature.inputs.items()}
            return session.run({key: info.name for key, info in signature.outputs.items()}, fed)

        yield run


def write_warmup(
    folder: Path, run: Run, inputs: Mapping[str, Specs], guesses: Callable[[Specs], Iterable[list[Any]]]
) -> None:
    """Writes what TF Serving replays before it takes traffic. It would fail to load if a request failed.

    Each signature gets a row of zeros, or else one of the `guesses`, which come from its specs alone. So no
    request holds anything of the user's rows.
    """
    (folder / WARMUP_FILE).parent.mkdir()
    with tf.io.TFRecordWriter(str(folder / WARMUP_FILE)) as writer:
        for name, specs in inputs.items():
            for parts in ([zero_row(spec).numpy() for spec in specs], *guesses(specs)):
                pairs = zip(specs, parts, strict=True)
                row = {spec.name: part[:1].repeat(spec.shape[0] or 1, 0) for spec, part in pairs}
                try:
                    run(name, row)
                except tf.errors.OpError:
                    continue
                log = prediction_log_pb2.PredictionLog()
                log.predict_log.request.model_spec.signature_name = name
                for spec in specs:
                    proto = tf.make_tensor_proto(row[spec.name], spec.dtype)
                    log.predict_log.request.inputs[spec.name].CopyFrom(proto)
                writer.write(log.SerializeToString())
                break
