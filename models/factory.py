"""The layer factory: an architecture asks it for layers, and so never needs to know the method.

To add a method, decorate a subclass with `@register("name")`. One in `models/factories/` is also listed in
`FACTORIES`, under its module.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from bayesian_layers._registry import Registry


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerFactory:
    """Makes the layers of a plain network. A method overrides the kinds of layer that it changes.

    Every `**kwargs` holds arguments of the stock Keras layer (`activation`, `use_bias`, `name`, ...).
    A subclass declares its options as dataclass fields.
    """

    def dense(self, units: int, **kwargs: Any) -> keras.Layer:
        """A hidden layer in place of `keras.layers.Dense`."""
        return keras.layers.Dense(units, **kwargs)

    def conv(self, rank: int, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any) -> keras.Layer:
        """A hidden layer in place of `keras.layers.Conv1D`, `Conv2D` or `Conv3D`."""
        return getattr(keras.layers, f"Conv{rank}D")(filters, kernel_size, **kwargs)

    def conv2d(self, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any) -> keras.Layer:
        """`conv` of rank 2."""
        return self.conv(2, filters, kernel_size, **kwargs)

    def normalized_conv2d(
        self, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any
    ) -> keras.Layer:
        """`conv2d` for outputs that are then batch-normalised, so that the kernel's size has no effect."""
        return self.conv2d(filters, kernel_size, **kwargs)

    def layer(self, kind: type[keras.Layer], *args: Any, **kwargs: Any) -> keras.Layer:
        """A hidden layer in place of a stock one of another `kind`, such as `keras.layers.Conv2DTranspose`.

        It is the stock layer where the method has no form of it.
        """
        return kind(*args, **kwargs)

    def dropout(self, rate: float = 0.0, *, by_channel: bool = False, **kwargs: Any) -> keras.Layer:
        """A place where dropout may go.

        Args:
            rate: the dropout that the architecture trains with under any method; 0 for none. Monte Carlo
                dropout puts its own rate here instead, and keeps it on at inference.
            by_channel: drop whole channels of a `[batch, height, width, channels]` input.
        """
        if not rate:
            return keras.layers.Identity(**kwargs)
        return (keras.layers.SpatialDropout2D if by_channel else keras.layers.Dropout)(rate, **kwargs)

    def head(self, units: int, **kwargs: Any) -> keras.Layer:
        """The last layer, which gives logits or the likelihood's parameters. Takes `name` and `dtype`."""
        return self.dense(units, **kwargs)


FACTORIES: Registry[type[LayerFactory]] = Registry(
    "bayesian_layers.models.factories",
    {
        "distance_heads": ("dm", "duq", "ova-dm"),
        "members": ("ensemble",),
        "standard": (
            "batch-ensemble",
            "deterministic",
            "lora-ensemble",
            "mc-dropout",
            "mcd-gp",
            "mfvi",
            "rank1",
            "rank1-cauchy",
            "sngp",
        ),
    },
)
_Factory = TypeVar("_Factory", bound=type[LayerFactory])


def register(name: str) -> Callable[[_Factory], _Factory]:
    """A class decorator that makes a factory known to `layer_factory`."""

    def add(factory: _Factory) -> _Factory:
        FACTORIES.add(name, factory)
        return factory

    return add


def layer_factory(method: str | LayerFactory, **options: Any) -> LayerFactory:
    """The factory of a method, with `options` (such as `ensemble_size=2`) in place of its defaults."""
    factory = method if isinstance(method, LayerFactory) else FACTORIES.get(method)()
    known = [field.name for field in dataclasses.fields(factory)]
    if unknown := sorted(set(options) - set(known)):
        raise ValueError(
            f"Expected options of {type(factory).__name__} ({', '.join(known) or 'it has none'}); "
            f"got {', '.join(unknown)}. Remove them or choose another method."
        )
    return dataclasses.replace(factory, **options)
