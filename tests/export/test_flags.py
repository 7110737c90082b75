"""A layer can flag rows, and `predict` and every export say which."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers._draws.noise import flag_rows


class FlagAbove(keras.Layer):
    def __init__(self, column):
        super().__init__()
        self.column = column

    def call(self, inputs):
        flag_rows("large", inputs[:, self.column] > 1)
        return inputs


def test_a_row_is_flagged_if_any_layer_of_any_member_flags_it(tmp_path):
    def member(*columns):
        return keras.Sequential([keras.Input((3,)), *map(FlagAbove, columns), bl.DenseFlipout(2)])

    model = bl.BayesianModel([member(0, 1), member(2), member()], "categorical", samples=6)
    x = np.float32([[2, 0, 0], [0, 0, 0], [0, 2, 0], [0, 0, 2]])
    assert model.predict(x, verbose=0)["large"].tolist() == [True, False, True, True]
    model.export(tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"](inputs=x)
    assert served["large"].numpy().tolist() == [True, False, True, True]


def test_a_hash_table_is_refused_for_a_device(runtimes, tmp_path):
    town = keras.Input((1,), dtype="string")
    looked_up = keras.layers.StringLookup(vocabulary=["Oslo"], output_mode="one_hot")(town)
    model = bl.BayesianModel(keras.Model(town, bl.DenseRank1(2)(looked_up)), "categorical")
    with pytest.raises(ValueError, match="Look them up before the network"):
        model.export(tmp_path / "lookup", "litert")
