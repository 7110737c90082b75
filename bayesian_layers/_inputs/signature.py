"""What a network takes as input, and how users' arrays, frames and batches are brought to that form."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._checks import require
from bayesian_layers._compat.private import layers_of
from bayesian_layers._inputs.origins import less_origin
from bayesian_layers._inputs.typical import Typical


def to_array(values: Any) -> np.ndarray:
    """A NumPy array from an array, a tensor, a list or a pandas object, without a copy where possible."""
    if hasattr(values, "iloc"):
        dtypes = list(values.dtypes) if values.ndim == 2 else [values.dtype]
        if all(dtype.kind in "biuf" for dtype in dtypes) and values.to_numpy().dtype == object:
            return values.to_numpy(np.float64, na_value=np.nan)  # Nullable or mixed numeric columns.
    return np.asarray(values)


def _array_or_tensor(values: Any) -> Any:
    is_tensor = isinstance(values, tf.Tensor | tf.Variable | keras.Variable)
    return tf.convert_to_tensor(values) if is_tensor else to_array(values)


def _spec(shape: Any, dtype: Any, name: str | None = None) -> tf.TensorSpec:
    dtype = tf.as_dtype(dtype)
    is_narrow = dtype.is_floating and dtype != tf.float64
    return tf.TensorSpec((None, *shape[1:]), tf.float32 if is_narrow else dtype, name)


def zero_row(like: Any) -> tf.Tensor:
    """One row for a tensor or a spec. A free size, such as a sequence's length, is taken as 32."""
    return tf.zeros([1, *(size or 32 for size in like.shape[1:])], like.dtype)


def _spec_to_text(spec: tf.TensorSpec) -> str:
    return json.dumps([spec.shape.as_list(), spec.dtype.name])


class Signature:
    """The inputs of one model.

    Sequential and functional networks declare theirs. For a subclassed one they are learned from the calls
    that succeed, and a size that has been seen to vary becomes free.

    Attributes:
        origins: for the inputs that float32 would blur, by their place: each column's origin and scale,
            `[2, columns]`. The network gets (x - origin) / scale.
    """

    def __init__(self, network: keras.Layer) -> None:
        self._network = network
        self._known: Any = None
        self._seen: Any = None
        self._trained = False  # Whether `_seen` comes from training data, which no prediction overrules.
        self._layers: list[keras.Layer] = []
        self.columns: list[str] | None = None  # Of the DataFrame that the model was fitted on.
        self.read_table: Callable[[Any], Any] | None = None  # Makes inputs of a table's raw columns.
        self.origins: dict[int, np.ndarray] = {}
        self.typical: Typical = {}

    def _declared(self) -> Any:
        if self._known is None:
            self._known = self._read_declared()
        return self._known

    def _read_declared(self) -> Any:
        inputs = getattr(self._network, "inputs", None)
        if not inputs:
            return None
        structure = inputs[0] if isinstance(self._network, keras.Sequential) else self._network.input
        if isinstance(structure, list | tuple) and len(structure) == 1:
            structure = structure[0]
        return keras.tree.map_structure(lambda t: _spec(t.shape, t.dtype, t.name), structure)

    @property
    def spec(self) -> Any:
        """A structure of `TensorSpec`s with a free batch size, or None while it is not known."""
        for known in (self._declared(), self._seen):
            if known is not None:
                return known
        shape = (self._network.get_build_config() or {}).get("input_shape")
        return shape and keras.tree.map_shape_structure(lambda s: _spec(s, tf.float32), shape)

    @property
    def accepts_missing(self) -> bool:
        return any(getattr(layer, "accepts_missing", False) for layer in self._all_layers())

    def _all_layers(self) -> list[keras.Layer]:
        """Walking a deep network takes longer than predicting a row, so a built one is walked once."""
        layers = self._layers or layers_of(self._network, keras.Layer)
        if self._network.built:
            self._layers = layers
        return layers

    @functools.cached_property
    def front(self) -> Any:
        """The layer that the network's one input is made for, such as a backbone. It reads paths or texts."""
        if not isinstance(declared := self._declared(), tf.TensorSpec):
            return None
        for layer in self._all_layers():
            if hasattr(layer, "as_batch"):
                own = layer.new_input()
                if (declared.shape.as_list(), declared.dtype) == ([*own.shape], own.dtype):
                    return layer
        return None

    def _as_rows(self, x: Any) -> Any:
        """The network's one input, as its `front` reads it."""
        rank = len(self._declared().shape)
        is_wrapped = isinstance(x, list | tuple) and len(x) == 1 and len(getattr(x[0], "shape", ())) == rank
        is_wrapped = is_wrapped or isinstance(x, Mapping)
        return self.front.as_rows(self._arrange(x, self._declared()) if is_wrapped else x)

    def arrays(self, x: Any) -> Any:
        """`x` as arrays in the network's structure, all of one length. Tensors stay, for their gradients."""
        declared = self._declared()
        if self.read_table:
            x = self.read_table(x)
        elif self.front and not hasattr(x, "columns"):
            x = self._as_rows(x)
        elif hasattr(x, "columns"):
            by_name = tf.nest.is_nested(declared)
            x = {str(name): x[name] for name in x.columns} if by_name else self._in_fitted_order(x)
        elif isinstance(x, list) and not (x and all(hasattr(item, "shape") for item in x)):
            x = x if tf.nest.is_nested(declared) else np.asarray(x)
        elif isinstance(x, list) and len(x) > 1 and isinstance(declared, tf.TensorSpec):
            x = np.asarray(x)  # A list of rows.
        if isinstance(x, Mapping):
            x = {
                k: v if isinstance(v, Mapping) else np.asarray(v) if isinstance(v, list) else v
                for k, v in x.items()
            }
        arrays = keras.tree.map_structure(_array_or_tensor, self._arrange(x, declared))
        lengths = [tuple(array.shape[:1]) for array in tf.nest.flatten(arrays)]
        if len(set(lengths)) > 1 or () in lengths:
            raise ValueError(f"Expected inputs with one and the same number of rows. Received: {lengths}")
        return arrays

    def _in_fitted_order(self, frame: Any) -> Any:
        names = [str(name) for name in frame.columns]
        if self.columns is None or names == self.columns:
            return frame
        if missing := [name for name in self.columns if name not in names]:
            raise ValueError(f"Expected the columns that the model was fitted on. Missing: {missing}")
        return frame.iloc[:, [names.index(name) for name in self.columns]]

    @staticmethod
    def _arrange(x: Any, declared: Any) -> Any:
        if declared is None:
            return tuple(x) if isinstance(x, list) else x
        specs = tf.nest.flatten(declared)
        if isinstance(x, Mapping):
            names = sorted(declared) if isinstance(declared, Mapping) else [spec.name for spec in specs]
            if missing := [name for name in names if name not in x]:
                raise ValueError(f"Expected inputs named {names}. Received: {list(x)}; missing: {missing}")
            x = [x[name] for name in names]
        parts = list(x) if isinstance(x, list | tuple) else [x]
        if len(parts) != len(specs):
            parts = tf.nest.flatten(parts)
        if len(parts) != len(specs):
            raise ValueError(f"Expected {len(specs)} inputs. Received: {len(parts)}")
        # A tuple, since `tf.data` would stack a list.
        return tf.nest.pack_sequence_as(tuple(declared) if isinstance(declared, list) else declared, parts)

    def parts(self, x: Any) -> list[Any]:
        """One batch's inputs as they came, in the order of the network's."""
        return tf.nest.flatten(self._arrange(x, self._declared()))

    def tensors(self, x: Any, *, in_step: bool = False) -> Any:
        """One batch as tensors of the network's dtypes and shapes.

        Args:
            in_step: in a compiled step float32 inputs have been checked, and so need no float64 arithmetic.
        """
        declared = self._declared()
        x = self.front.as_batch(self._as_rows(x)) if self.front else self._arrange(x, declared)
        if declared is not None:
            parts = tf.nest.flatten(x)
            for place, (origin, scale) in self.origins.items():
                if not (in_step and parts[place].dtype == tf.float32):
                    wide = tf.TensorSpec(tf.nest.flatten(declared)[place].shape, tf.float64)
                    is_narrow = tf.is_tensor(parts[place]) and parts[place].dtype == tf.float32
                    given = _conform(parts[place], tf.TensorSpec(wide.shape) if is_narrow else wide)
                    parts[place] = less_origin(given, origin, scale)
            pairs = zip(parts, tf.nest.flatten(declared), strict=True)
            return tf.nest.pack_sequence_as(x, [_conform(value, spec) for value, spec in pairs])
        parts = [tf.convert_to_tensor(part) for part in tf.nest.flatten(x)]
        for place, (origin, scale) in self.origins.items():  # A subclassed student has its teacher's.
            if not (in_step and parts[place].dtype == tf.float32):
                parts[place] = less_origin(parts[place], origin, scale)
        x = tf.nest.pack_sequence_as(x, parts)
        return tf.nest.map_structure(lambda t: tf.cast(t, tf.float32) if t.dtype.is_floating else t, x)

    def spec_for(self, x: Any) -> Any:
        """The specs to compile for, in the structure of the tensors `x`."""
        known = self._seen if self._declared() is None else self._declared()
        new = [_spec(t.shape, t.dtype) for t in tf.nest.flatten(x)]
        old = tf.nest.flatten(known) if known is not None else []
        if [(spec.shape.rank, spec.dtype) for spec in old] == [(spec.shape.rank, spec.dtype) for spec in new]:
            pairs = zip(old, new, strict=True)
            new = [tf.TensorSpec(a.shape.most_specific_compatible_shape(b.shape), a.dtype) for a, b in pairs]
        return tf.nest.pack_sequence_as(x, new)

    def remember(self, x: Any, *, trained: bool = False) -> None:
        """Learns from inputs that the network has taken. Of another rank or type, only training's count."""
        if self._declared() is not None:
            return

        def agrees(old: tf.TensorSpec, new: tf.TensorSpec) -> bool:
            widens = new.dtype.is_floating and not self._trained
            return old.shape.rank == new.shape.rank and (old.dtype == new.dtype or widens)

        spec = self.spec_for(x)
        if trained or self._seen is None or all(map(agrees, *map(tf.nest.flatten, (self._seen, spec)))):
            self._seen, self._trained = spec, self._trained or trained

    def checked(self, x: Any) -> Any:
        """`tensors(x)`, if its values are ones that the network can take. Not for a compiled step."""
        are_pixels = all(len(getattr(part, "shape", ())) == 4 for part in tf.nest.flatten(x))  # Not files.
        x = self.tensors(x)
        for value in tf.nest.flatten(x):
            if value.dtype.is_floating:
                require(
                    self.is_usable(value),
                    value,
                    "Expected finite inputs (no NaN or infinity). Received: {}. Fill in or drop those rows.",
                )
        for layer in self._all_layers():
            if hasattr(layer, "check_inputs"):
                layer.check_inputs(x)
        if are_pixels and hasattr(self.front, "check_pixels"):
            layers = getattr(self._network, "layers", ())
            if self.front in [one for one in layers if not isinstance(one, keras.layers.InputLayer)][:1]:
                self.front.check_pixels(x)  # A layer before it might bring them to its range.
        return x

    def is_usable(self, value: tf.Tensor) -> tf.Tensor:
        return ~tf.math.is_inf(value) if self.accepts_missing else tf.math.is_finite(value)

    def serving_specs(self, given: Any = None) -> Any:
        """The specs with a serving request's names: the user's own, else `inputs`, `inputs_1`..."""
        spec = self.spec if given is None else given
        if not tf.nest.flatten(spec) or spec is None:
            raise ValueError(
                "The network's inputs are not known yet. Call `predict` once, or pass `input_signature`."
            )
        spec = spec[0] if isinstance(spec, list | tuple) and len(spec) == 1 else spec

        def name_of(position: int, path: tuple[Any, ...], one: tf.TensorSpec) -> str:
            if path and isinstance(path[-1], str):
                return path[-1]
            if one.name and not re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", one.name):
                return one.name
            return f"inputs_{position}" if position else "inputs"

        paths = keras.tree.flatten_with_path(spec)
        named = [
            tf.TensorSpec(one.shape, tf.float64 if i in self.origins else one.dtype, name_of(i, path, one))
            for i, (path, one) in enumerate(paths)
        ]
        return keras.tree.pack_sequence_as(spec, named)

    def get_state(self) -> dict[str, Any]:
        """What was learned from the data, for the model's config. Each spec is one string of JSON."""
        seen = None if self._seen is None else tf.nest.map_structure(_spec_to_text, self._seen)
        origins = (
            {"origins": [[place, o.tolist()] for place, o in self.origins.items()]} if self.origins else {}
        )
        state = {"seen": keras.saving.serialize_keras_object(seen), "columns": self.columns, **origins}
        return state | ({"typical": json.dumps(list(self.typical.items()))} if self.typical else {})

    def set_state(self, state: dict[str, Any]) -> None:
        seen = keras.saving.deserialize_keras_object(state["seen"])
        self._seen = seen and tf.nest.map_structure(lambda text: tf.TensorSpec(*json.loads(text)), seen)
        self.columns, self._trained = state["columns"], self._seen is not None
        self.origins = {place: np.array(values) for place, values in state.get("origins", ())}
        self.typical = dict(json.loads(state.get("typical", "[]")))


def _conform(value: Any, spec: tf.TensorSpec) -> tf.Tensor:
    is_text = value.dtype == tf.string if tf.is_tensor(value) else np.asarray(value).dtype.kind in "OSU"
    if is_text != (spec.dtype == tf.string):
        wanted = "text" if spec.dtype == tf.string else "numbers. Encode text and categories first"
        raise ValueError(f"Received an input of type {value.dtype}, but the network expects {wanted}.")
    tensor = tf.convert_to_tensor(value)
    if len(tensor.shape) == len(spec.shape) - 1 and spec.shape[-1] == 1:
        tensor = tensor[..., None]
    if not spec.shape.is_compatible_with(tensor.shape):
        raise ValueError(
            f"Expected inputs of shape {spec.shape}, with the rows first. Received: {value.shape}"
        )
    return tensor if tensor.dtype == spec.dtype else tf.cast(tensor, spec.dtype)
