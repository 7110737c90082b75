"""Converting custom layers whose `__init__` has no `**kwargs`, and so refuses part of its own config."""

import keras
import numpy as np
import pytest
from keras import layers

from bayesian_layers.models import convert

X = np.random.default_rng(0).normal(size=(6, 3, 4)).astype("float32")


class Scale(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, shape):
        self.shift = self.add_weight(shape[-1:], "random_normal")

    def call(self, x):
        return self.factor * x + self.shift

    def compute_output_shape(self, shape):
        return shape


class ScaleWithConfig(Scale):
    def get_config(self):
        return super().get_config() | {"factor": self.factor}


class Residual(keras.Layer):
    def __init__(self, units):
        super().__init__()
        self.dense, self.scale = layers.Dense(units, "tanh", name="inner"), Scale(3.0)

    def call(self, x):
        return x + self.scale(self.dense(x))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.block, self.last = Residual(4), layers.Dense(2)

    def call(self, x):
        return self.last(self.block(x))


def around(layer):
    return keras.Sequential([keras.Input((3, 4)), layer, layers.Dense(2)])


NETWORKS = {
    "leaf": lambda: around(Scale(2.0)),
    "with a config": lambda: around(ScaleWithConfig(2.0)),
    "in a wrapper": lambda: around(layers.TimeDistributed(Scale(2.0))),
    "block": lambda: around(Residual(4)),
    "subclassed": Subclassed,
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_converted_network_gives_the_same_outputs(kind):
    trained = NETWORKS[kind]()
    expected, conversion = trained(X), convert(trained, "batch-ensemble", ensemble_size=2)
    np.testing.assert_allclose(conversion.network(X), expected, atol=1e-5)
    assert len(conversion.changed) == (2 if kind in ("block", "subclassed") else 1)


def test_a_converted_block_is_saved_and_loaded(tmp_path):
    network = convert(around(Residual(4)), "batch-ensemble", ensemble_size=2).network
    network.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", custom_objects={"Residual": Residual})
    np.testing.assert_allclose(loaded(X), network(X), atol=1e-5)


def test_a_copy_keeps_its_name_and_dtype_and_stays_frozen():
    scale = Scale(2.0)
    scale.name, scale.trainable, scale.dtype_policy = "mine", False, "mixed_float16"
    copy = convert(around(scale), "rank1").network.get_layer("mine")
    assert copy is not scale and (copy.trainable, copy.dtype_policy.name) == (False, "mixed_float16")


def test_a_setting_that_the_config_cannot_hand_back_is_not_lost_silently():
    class Misnamed(Scale):
        def __init__(self, factor=1.0):
            super().__init__(factor)

        def get_config(self):
            return super().get_config() | {"multiplier": self.factor}

    with pytest.raises(ValueError, match="give Misnamed a get_config that returns the arguments of its"):
        convert(around(Misnamed(2.0)), "rank1")
