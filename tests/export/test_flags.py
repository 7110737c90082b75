"""A layer can flag rows, and `predict` and every export say which."""

import keras
import numpy as np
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


def test_a_row_is_flagged_if_any_layer_of_any_member_flags_it(assert_exports, tmp_path):
    def member(*columns):
        return keras.Sequential([keras.Input((3,)), *map(FlagAbove, columns), bl.DenseFlipout(2)])

    model = bl.BayesianModel([member(0, 1), member(2), member()], "categorical", samples=6)
    x = np.float32([[2, 0, 0], [0, 0, 0], [0, 2, 0], [0, 0, 2]])
    assert model.predict(x, verbose=0)["large"].tolist() == [True, False, True, True]
    model.export(tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"](inputs=x)
    assert served["large"].numpy().tolist() == [True, False, True, True]
    assert_exports(model, {"inputs": x})
