"""The signatures of an export: what each takes, and what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.export import NotPortable, Servable
from bayesian_layers.model.named_outputs import PREDICTION, flattened, unflattened, with_prediction
from bayesian_layers.tabular.column_inputs import ColumnInputs

COLUMNS = "columns"


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Takes the model's own inputs. If it has a `schema`, categories are respelled, and classes are named.

    Attributes:
        inputs: the model's, as named `TensorSpec`s.
        parses_text: as in `ColumnInputs`.
        returns_text: whether `prediction` is the class's name, and not its number.
        omits: outputs that are there only for another endpoint.
    """

    model: Any
    inputs: Any
    parses_text: bool = True
    returns_text: bool = True
    omits: tuple[str, ...] = ()

    @property
    def spec(self) -> Any:
        return self.inputs

    @property
    def _columns(self) -> ColumnInputs:
        schema, groups = self.model.schema, {}
        for pooling in (stage.pooling for stage in self.model.stages if hasattr(stage, "pooling")):
            if pooling.by == "group" and isinstance(pooling.names[0], str):
                groups[schema.named("category")[pooling.source[1]]] = pooling.names
        return ColumnInputs(schema, self.parses_text, groups)

    def before(self, x: Any) -> Any:
        """The model's inputs."""
        if not (self.model.schema and self.model.schema.named("category")):
            return x
        columns = [x["categories"][:, place] for place in range(x["categories"].shape[1])]
        return {**x, "categories": self._columns.categories(columns)}

    def after(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The response, from what `predict` returns."""
        outputs = {key: values for key, values in outputs.items() if key not in self.omits}
        return with_prediction(self.model, outputs, as_text=self.returns_text)

    def around(self, servable: Servable) -> Servable:
        def serve(request: Any, *others: Any) -> Any:
            return self.after(servable.serve(self.before(request), *others))

        return servable._replace(spec=self.spec, serve=serve)

    def as_model(self, run: Any) -> Any:
        """Makes a written endpoint take the model's inputs by name and answer like `predict`, for a check."""

        def answer(x: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            found = self._as_predicted(run(self._request(x)))
            if PREDICTION in found:
                given, own = found.pop(PREDICTION), np.asarray(self.after(found)[PREDICTION])
                if not np.array_equal(tf.constant(given), own):
                    raise NotPortable(f"Its `{PREDICTION}` is not the class that its other outputs choose.")
            return found

        return answer

    def _request(self, x: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return x

    def _as_predicted(self, response: Mapping[str, Any]) -> dict[str, Any]:
        return dict(response)


class ColumnsEndpoint(Endpoint):
    """Takes each of a table's columns by name, and gives a single target's answers as `[rows]`."""

    @property
    def spec(self) -> Any:
        return self._columns.spec

    def before(self, x: Any) -> Any:
        packed = self._columns(x)
        return tf.nest.map_structure(lambda part, spec: tf.cast(part, spec.dtype), packed, self.inputs)

    def after(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        outputs = super().after(outputs)
        return outputs if self.model.likelihood.is_classification else flattened(outputs)

    def _request(self, x: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return self._columns.request(x)

    def _as_predicted(self, response: Mapping[str, Any]) -> dict[str, Any]:
        return unflattened(response)
