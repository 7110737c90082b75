"""Which targets share a bound: all, or those of one class, one position or one group (Vovk et al., 2005)."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np
import tensorflow as tf

from bayesian_layers._config import Configurable, register
from bayesian_layers._inputs.signature import Signature
from bayesian_layers._inputs.weights import spread
from bayesian_layers.predictive import Predictive

MAX_GROUPS = 1000
By = str | int | tuple[str, int] | None


@register
@dataclasses.dataclass(eq=False)
class Pooling(Configurable):
    """Numbers the pools from 0. A group that calibration did not see is -1.

    Attributes:
        by: `"all"`, `"class"`, `"target"` or `"group"`.
        source: for groups, the place of their input among the network's, and their column in it.
        names: each pool's class, position or group, as calibration found them.
    """

    by: str = "all"
    source: tuple[int, int] = (0, 0)
    names: tuple[Any, ...] = ()

    @classmethod
    def from_argument(cls, by: "By | Pooling", signature: Signature) -> Self:
        if isinstance(by, Pooling):
            return cls(by.by, by.source)
        if by in (None, "class", "target"):
            return cls(str(by or "all"))
        specs, sources = tf.nest.flatten(signature.serving_specs()), dict[Any, tuple[int, int]]()
        for place, spec in enumerate(specs):
            if spec.shape[1:].num_elements() == 1:
                sources[spec.name] = (place, 0)
            for column in range(spec.shape[1] or 0) if len(spec.shape) == 2 else ():
                names = [column, *(signature.columns or ())[column : column + 1]] if len(specs) == 1 else []
                sources |= dict.fromkeys([(spec.name, column), *names], (place, column))
        if not isinstance(by, str | int | tuple) or by not in sources:
            raise ValueError(
                "Expected `by` to be 'class', 'target', or the input or column that holds each row's group, "
                f"such as {list(sources)[-6:]}. Received: {by!r}"
            )
        return cls("group", sources[by])

    def discover(self, predictive: Predictive, inputs: Any) -> None:
        """Adds the pools of a batch of calibration rows to `names`."""
        classes, found = predictive.class_probabilities, [0]
        if self.by == "class":
            if classes is None:
                raise ValueError("by='class' is for classes. For numbers, pool by 'target' or by a group.")
            found = list(range(classes.shape[-1]))
        elif self.by == "target":
            found = list(range(_entry_shape(predictive)[1:].num_elements()))
        elif self.by == "group":
            found = [name for name in self._group_names(inputs) if name == name]  # Not NaN.
        self.names = tuple(dict.fromkeys([*self.names, *found]))
        if self.by == "group" and len(self.names) > MAX_GROUPS:
            raise ValueError(f"Expected at most {MAX_GROUPS} groups; `by` names a column with more values.")

    def pools(self, predictive: Predictive, inputs: Any) -> tf.Tensor:
        """Each one's pool, in a shape that broadcasts against the class probabilities, or else the mean."""
        classes = predictive.class_probabilities
        rank = len((predictive.mean if classes is None else classes).shape)
        if self.by == "group":
            values = self._groups(inputs)
            matches = tf.equal(values[:, None], tf.constant(self.names, values.dtype))
            return spread(tf.reduce_max(tf.where(matches, tf.range(len(self.names)), -1), 1), rank)
        if self.by != "target":
            return tf.range(len(self.names))
        shape = _entry_shape(predictive)[1:]
        if shape.num_elements() != len(self.names):
            raise ValueError(f"by='target' needs {len(self.names)} targets in every row; got shape {shape}.")
        return spread(tf.reshape(tf.range(len(self.names)), [1, *shape]), rank)

    def warn_of_unseen(self, inputs: Any) -> None:
        if self.by == "group" and (unseen := [n for n in self._group_names(inputs) if n not in self.names]):
            warnings.warn(
                f"No calibration row was in the groups {unseen[:10]}, or too few were, so their rows get "
                "every class, or an unbounded interval.",
                stacklevel=2,
            )

    def _groups(self, inputs: Any) -> tf.Tensor:
        if inputs is None:
            raise ValueError("Bounds by group need the rows' inputs. Use `model.predict`.")
        values = tf.nest.flatten(inputs)[self.source[0]]
        return values if len(values.shape) == 1 else tf.reshape(values[:, self.source[1]], [-1])

    def _group_names(self, inputs: Any) -> list[Any]:
        values = np.unique(self._groups(inputs).numpy()).tolist()
        return [value.decode() if isinstance(value, bytes) else value for value in values]


def _entry_shape(predictive: Predictive) -> tf.TensorShape:
    classes = predictive.class_probabilities
    return predictive.mean.shape if classes is None else classes.shape[:-1]
