"""A layer can flag rows, and `predict` and every export say which."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers._draws.noise import flag_rows
from bayesian_layers.tabular.encoder import TableEncoder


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


def test_a_table_with_categories_exports_and_flags_those_it_has_not_seen(assert_exports, tmp_path):
    inputs = {"numbers": keras.Input((2,)), "categories": keras.Input((2,), dtype="string")}
    vocabularies = [["female", "male"], ["Oslo", "Tromsø", "Lima"]]
    encoder = TableEncoder(mean=[1, 2], scale=[1, 3], flagged=[0], cycles=[[1, 7]], vocabularies=vocabularies)
    model = bl.BayesianModel(keras.Model(inputs, bl.DenseRank1(2)(encoder(inputs))), "categorical", samples=4)
    x = {
        "numbers": np.float32([[np.nan, 20_527], [1, -3], [0, np.nan]]),
        "categories": np.array([["female", "Tromsø"], ["Female", "Oslo"], ["male", "Rome"]], object),
    }
    assert model.predict(x, verbose=0)["unseen_category"].tolist() == [False, True, True]
    assert_exports(model, x, validation_data=(x, [0, 1, 1]))

    town = keras.Input((1,), dtype="string")
    looked_up = keras.layers.StringLookup(vocabulary=["Oslo"], output_mode="one_hot")(town)
    model = bl.BayesianModel(keras.Model(town, bl.DenseRank1(2)(looked_up)), "categorical")
    with pytest.raises(ValueError, match="Look them up before the network"):
        model.export(tmp_path / "lookup", "litert")
