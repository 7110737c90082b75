"""The one reader: whatever a user passes becomes checked batches here."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import tensorflow as tf

from bayesian_layers._inputs.batch import Batch, rows_in, slice_rows, unpack
from bayesian_layers._inputs.signature import Signature, to_array
from bayesian_layers._inputs.sources import NO_ROWS, Arrays, Data, Element, Stream, is_stream
from bayesian_layers._inputs.weights import as_weight


class Targets(Protocol):
    """What the reader asks of a model's likelihoods."""

    def arranged(self, values: Any, what: str) -> Any:
        """Targets or weights as one array, or as a dict by the output's name."""

    def checked(self, y: Any, weight: Any, class_weight: Any) -> tuple[Any, Any]:
        """Targets and weights as tensors. Raises for those that the likelihoods cannot take."""

    def less_origins(self, y: Any) -> Any:
        """Targets as a compiled step takes them. Those that are float32 have been checked, and are so."""

    def mask(self, y: Any) -> Any:
        """Which targets count."""


class Reader:
    """Reads one model's data.

    Args:
        build: builds the model, if it is not built, from a batch of inputs.
    """

    def __init__(self, signature: Signature, targets: Targets, build: Callable[[Any], None]) -> None:
        self.signature, self._targets, self._build = signature, targets, build

    def inputs(self, x: Any, batch_size: int | None = None) -> Iterator[Any]:
        """Checked batches of inputs, for prediction. A stream's targets are dropped unread."""

        def check(element: Any) -> Element:
            several = isinstance(self.signature.spec, list | tuple) and isinstance(element, tuple)
            is_bare = several and len(element) > 1 and not tf.nest.is_nested(element[0])
            return (self._checked_inputs(element if is_bare else unpack(element)[0]),)

        steps, inputs = (check, self.batch), None
        data = Stream(x, *steps) if is_stream(x) else Arrays((self.signature.arrays(x),), *steps)
        has_types = not any(isinstance(leaf, int) for leaf in tf.nest.flatten(x))  # `[[1, 2]]` names none.
        for (inputs,) in data.elements(batch_size):
            yield inputs
            if has_types:  # Not reached if the network failed on this batch.
                self.signature.remember(inputs)
        if inputs is None:
            raise ValueError(NO_ROWS)

    def read(
        self, x: Any, y: Any = None, weight: Any = None, *, class_weight: Any = None, labelled: bool = True
    ) -> Data:
        """Opens rows with their targets and weights. With `labelled=False` targets may be absent."""
        steps = (lambda element: self._checked(*unpack(element), class_weight), self.batch)
        if is_stream(x) and (y is not None or weight is not None):
            raise ValueError(
                "Expected a data set to yield its own targets and weights, not `y` or `sample_weight`."
            )
        data = Stream(x, *steps) if is_stream(x) else Arrays(self.arrays(x, y, weight), *steps)
        if len(data.first) == 1 and labelled:
            raise ValueError("Expected targets: pass `y`, or a data set that yields (x, y).")
        return data

    def split(self, fraction: float, x: Any, y: Any, weight: Any) -> tuple[Element, Element]:
        """The first rows of some arrays, and the last `fraction` of them, as Keras's `validation_split`."""
        if is_stream(x):
            raise ValueError("`validation_split` needs arrays. For a data set, pass `validation_data`.")
        arrays = self.arrays(x, y, weight)
        rows = len(tf.nest.flatten(arrays)[0])
        if not 0 < (cut := int(rows * (1 - fraction))) < rows:
            raise ValueError(
                f"Expected `validation_split` to leave rows on both sides. Received: {fraction} of {rows}"
            )
        return slice_rows(arrays, slice(cut)), slice_rows(arrays, slice(cut, None))

    def batch(self, element: Any) -> Batch:
        """A data set's element as a `Batch`. It makes no checks of values, so a compiled step can call it."""
        x, y, weight, extras = unpack(element)
        x = self.signature.tensors(x, in_step=True)
        y, weight = self._targets.arranged(y, "y"), self._targets.arranged(weight, "sample_weight")
        y = None if y is None else self._targets.less_origins(y)
        weight = tf.ones([rows_in(x)]) if weight is None else tf.nest.map_structure(as_weight, weight)
        return Batch(x, y, weight, None if y is None else self._targets.mask(y), extras)

    def arrays(self, x: Any, y: Any, weight: Any) -> Element:
        x = self.signature.arrays(x)
        if not (rows := tf.nest.flatten(x)[0].shape[0]):
            raise ValueError("Expected some rows. Received empty arrays.")

        def column(values: Any, what: str) -> Any:
            if isinstance(values, Mapping):
                return {name: column(part, what) for name, part in values.items()}
            array = None if values is None else to_array(values)
            if array is not None and (array.shape[:1] != (rows,) or array.dtype.kind not in "biuf"):
                raise ValueError(
                    f"Expected `{what}` to hold numbers for {rows} rows, as x has. "
                    f"Received: shape {array.shape}, type {array.dtype}"
                )
            return array

        given = {"y": y, "sample_weight": weight}
        y, weight = (column(self._targets.arranged(values, what), what) for what, values in given.items())
        return x, y, weight

    def _checked_inputs(self, x: Any) -> Any:
        x = self.signature.checked(x)
        self._build(x)
        return x

    def _checked(self, x: Any, y: Any, weight: Any, extras: Any, class_weight: Any) -> Element:
        x = self._checked_inputs(x)
        if y is None:
            if weight is not None:
                raise ValueError("Expected targets `y` beside `sample_weight`.")
            return (x,)
        y, weight = self._targets.checked(y, weight, class_weight)
        if extras is not None:
            return x, y, tf.ones([rows_in(x)]) if weight is None else weight, extras
        return (x, y) if weight is None else (x, y, weight)
