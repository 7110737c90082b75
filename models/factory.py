"""The layer factory: an architecture asks it for layers, and so never needs to know the method.

To add a method, decorate a subclass with `@FACTORIES.register("name")`.
"""

import dataclasses
from typing import Any

import keras

from bayesian_layers._registry import FACTORIES


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerFactory:
    """Makes the layers of one method, so that an architecture can be written once for all methods.

    This class makes ordinary Keras layers. A method's subclass overrides the kinds that it changes, and
    declares its options as dataclass fields. Get one from `layer_factory`.

    Every `**kwargs` holds arguments of the Keras layer, such as `activation`, `use_bias` and `name`.
    """

    def dense(self, units: int, **kwargs: Any) -> keras.Layer:
        """Returns a hidden layer in place of `keras.layers.Dense`.

        Args:
            units: the number of outputs.
        """
        return keras.layers.Dense(units, **kwargs)

    def conv(self, rank: int, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any) -> keras.Layer:
        """Returns a hidden layer in place of `keras.layers.Conv1D`, `Conv2D` or `Conv3D`.

        Args:
            rank: 1, 2 or 3.
            filters: the number of output channels.
            kernel_size: the size of the window.
        """
        return getattr(keras.layers, f"Conv{rank}D")(filters, kernel_size, **kwargs)

    def conv2d(self, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any) -> keras.Layer:
        """Returns a hidden layer in place of `keras.layers.Conv2D`.

        Args:
            filters: the number of output channels.
            kernel_size: the size of the window.
        """
        return self.conv(2, filters, kernel_size, **kwargs)

    def normalized_conv2d(
        self, filters: int, kernel_size: int | tuple[int, ...], **kwargs: Any
    ) -> keras.Layer:
        """Returns a `conv2d` layer that batch normalisation will follow. `"mfvi"` gives it another prior.

        Args:
            filters: the number of output channels.
            kernel_size: the size of the window.
        """
        return self.conv2d(filters, kernel_size, **kwargs)

    def layer(self, kind: type[keras.Layer], *args: Any, **kwargs: Any) -> keras.Layer:
        """Returns a hidden layer in place of any other Keras layer; that layer itself if the method has none.

        Args:
            kind: the Keras class, such as `keras.layers.Conv2DTranspose`.
            *args: that class's arguments.
        """
        return kind(*args, **kwargs)

    def dropout(self, rate: float = 0.0, *, by_channel: bool = False, **kwargs: Any) -> keras.Layer:
        """Returns the layer for a place where dropout may go. It is the identity if there is to be none.

        Args:
            rate: the dropout that the architecture trains with under any method; 0 for none. Monte Carlo
                dropout puts its own rate here instead, and keeps it on at inference.
            by_channel: drop whole channels of a `[batch, height, width, channels]` input.
        """
        if not rate:
            return keras.layers.Identity(**kwargs)
        return (keras.layers.SpatialDropout2D if by_channel else keras.layers.Dropout)(rate, **kwargs)

    def head(self, units: int, **kwargs: Any) -> keras.Layer:
        """Returns the output layer, which gives logits or the likelihood's parameters.

        Args:
            units: the number of outputs.
            **kwargs: `name` and `dtype`.
        """
        return self.dense(units, **kwargs)


def layer_factory(method: str | LayerFactory, **options: Any) -> LayerFactory:
    """Returns the `LayerFactory` of a method, to build your own architecture with.

    ```python
    layers = bl.models.layer_factory("sngp", spectral_bound=3.0)
    network = keras.Sequential([keras.Input((8,)), layers.dense(64, activation="relu"), layers.head(3)])
    ```

    | Method | Options |
    |---|---|
    | `deterministic` | none |
    | `mc-dropout` | `dropout_rate` |
    | `mfvi` | `layer_options`, a dict of arguments for every layer |
    | `batch-ensemble`, `rank1`, `rank1-cauchy` | `ensemble_size`, `layer_options` |
    | `lora-ensemble` | `ensemble_size`, `rank`, `layer_options` |
    | `sngp` | `spectral_bound`; `head_options`, a dict of arguments for the GP head |
    | `mcd-gp` | those of `mc-dropout` and `sngp` |
    | `ensemble` (dense layers only) | `ensemble_size` |
    | `duq` | `head_options`, a dict of arguments for `bl.distance.DUQ` |
    | `dm`, `ova-dm` | none |

    Args:
        method: a method's name, or a factory to copy.
        **options: the method's options, in place of its defaults.
    """
    factory = method if isinstance(method, LayerFactory) else FACTORIES.get(method)()
    known = [field.name for field in dataclasses.fields(factory)]
    if unknown := sorted(set(options) - set(known)):
        raise ValueError(
            f"Expected options of {type(factory).__name__} ({', '.join(known) or 'it has none'}); "
            f"got {', '.join(unknown)}. Remove them or choose another method."
        )
    return dataclasses.replace(factory, **options)
