"""The base class of priors, and the priors with fixed parameters."""

import dataclasses
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._arguments import require_positive
from bayesian_layers._config import Configurable, register_as, resolve
from bayesian_layers._registry import PRIORS


@dataclasses.dataclass(eq=False)
class Prior(Configurable):
    """The base class of priors. A subclass is a dataclass of settings that implements `distribution`.

    ```python
    layer = bl.DenseFlipout(16, prior=bl.priors.Horseshoe(scale=0.1))
    ```

    Each weight works on its own copy of the prior, so layers can share one.
    """

    def build(self, layer: keras.Layer, weight: Any) -> None:
        """Checks that the prior suits the `RandomWeight`, and adds to `layer` any variables that it needs."""

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        """Returns the prior as a TFP distribution.

        Args:
            posterior: the weight's current posterior. Only priors that adapt to it, such as `Tied`, read it.
        """
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class _LocationScale(Prior):
    loc: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        require_positive(scale=self.scale)


@PRIORS.register("normal")
class Normal(_LocationScale):
    """An independent Normal on each entry. Its name is `"normal"`, and it is the default.

    Args:
        loc: the mean.
        scale: the standard deviation.
    """

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        return tfd.Normal(float(self.loc), float(self.scale))


@PRIORS.register("cauchy")
class Cauchy(_LocationScale):
    """An independent Cauchy on each entry, which allows a few large weights. Its name is `"cauchy"`.

    Args:
        loc: the median.
        scale: half the distance between the quartiles.
    """

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        return tfd.Cauchy(float(self.loc), float(self.scale))


@register_as("priors")
@dataclasses.dataclass(eq=False)
class Fixed(Prior):
    """A TFP distribution, held as its class name and its parameters' values so that it can be saved."""

    description: dict[str, Any]

    def build(self, layer: keras.Layer, weight: Any) -> None:
        with tf.init_scope():
            prior = _rebuild(self.description)
        shape = tuple(prior.batch_shape + prior.event_shape)
        sizes = zip(reversed(shape), reversed(weight.shape), strict=False)
        if len(shape) > len(weight.shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"Expected a prior that broadcasts to the shape of '{weight.name}', {weight.shape}. "
                f"Received one of shape {shape}. A scalar distribution applies to every entry."
            )

    def distribution(self, posterior: tfd.Distribution) -> tfd.Distribution:
        return _rebuild(self.description)

    def get_config(self) -> dict[str, Any]:
        return {"description": self.description}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


def _describe(value: Any) -> Any:
    if isinstance(value, tfd.Distribution):
        name = type(value).__name__
        if not issubclass(type(value), getattr(tfd, name, ())):
            raise ValueError(f"Expected a prior from `tfp.distributions`, or a `Prior`. Received: {name}")
        given = {k: v for k, v in value.parameters.items() if v is not None and k not in ("name", "dtype")}
        return {"distribution": name, "parameters": {k: _describe(v) for k, v in given.items()}}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if isinstance(value, tf.Variable | keras.Variable) or getattr(value, "trainable_variables", None):
        raise ValueError(
            "Expected a prior with fixed parameters. Received one that holds a variable, which would not be "
            "trained. For a prior that is learned, use `bl.priors.EmpiricalBayes`."
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected a prior whose parameters are numbers or distributions. Received: {value!r}. "
            "Subclass `bl.priors.Prior` for anything else."
        )
    return array.tolist()


def _rebuild(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebuild(item) for item in value] if value and isinstance(value[0], dict) else list(value)
    if not isinstance(value, dict):
        return value
    kind = getattr(tfd, value["distribution"], None)
    if not (isinstance(kind, type) and issubclass(kind, tfd.Distribution)):
        raise ValueError(f"Expected the name of a TFP distribution. Received: {value['distribution']!r}")
    parameters = {k: _rebuild(v) for k, v in value["parameters"].items()}
    for name in parameters.keys() & {"loc", "scale", "df", "scale_diag", "scale_tril", "low", "high"}:
        parameters[name] = tf.constant(np.asarray(parameters[name], np.float32))
    return kind(**parameters)


def get(identifier: Any) -> Prior:
    """A prior from its name, its config, a TFP distribution or itself."""
    if isinstance(identifier, tfd.Distribution):
        return Fixed(_describe(identifier))
    return resolve(identifier, Prior, PRIORS, "prior")
