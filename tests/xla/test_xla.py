import keras
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.devices import check as device_check
from bayesian_layers.experiments.devices.cases import CLASSES, Case, builder_cases, layer_cases

LAYERS = layer_cases()
# Each linear map and each perturbation once. `check-device` runs every combination, and names the faulty one.
LINEAR = [
    "DenseLocalReparameterization",
    "DenseRank1:cauchy",
    "Conv1DReparameterization",
    "Conv2DFlipout",
    "Conv3DBatchEnsemble",
    "DepthwiseConv1DBatchEnsemble",
    "SeparableConv2DRank1",
    "Conv2DTransposeBatchEnsemble",
    "MultiHeadAttentionBatchEnsemble",
]
HIDDEN = [
    *LINEAR,
    "MCDropout",
    "SpectralNormalization",
    "RandomFourierFeatures",
    "LSTMCellReparameterization",
    "GRUCellFlipout",
    "LatentGaussian",
]
FAMILIES = ("Dense", "Conv", "Depthwise", "Separable", "Einsum", "MultiHead", "LSTM", "GRU")
# `mcd-gp` is `mc-dropout` and `sngp` together, and the layers of `mfvi` are among those above.
BUILDERS = ["wide_resnet:mcd-gp", "wide_resnet:batch-ensemble", "bert:mc-dropout", "bert:rank1"]


def side_by_side():
    """The hidden layers in one network, so that one trace tests them all."""
    x, cases = keras.Input((4, 4, 4, 4)), [LAYERS[name] for name in HIDDEN]
    branches = [case.network()(x[(slice(None), *[0] * (4 - len(case.shape)))]) for case in cases]
    return keras.Model(x, keras.layers.Add()(branches))


CASES = {
    "hidden layers": Case(side_by_side, (4, 4, 4, 4)),
    **{name: case for name, case in LAYERS.items() if name not in HIDDEN and not name.startswith(FAMILIES)},
    **{name: builder_cases()[name] for name in BUILDERS},
}


@pytest.mark.parametrize("name", CASES)
def test_the_steps_lower_to_static_float32_hlo(name):
    assert device_check.compile_faults(CASES[name]) == []


def test_every_public_layer_has_a_case():
    layers = {name for name in bl.__all__ if isinstance(getattr(bl, name), type)}
    layers = {name for name in layers if issubclass(getattr(bl, name), keras.Layer)} - {"BayesianModel"}
    assert layers <= {name.partition(":")[0] for name in layer_cases()}, (
        "Add it to experiments/devices/cases.py"
    )


def planted(function):
    return Case(
        lambda: keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(CLASSES), keras.layers.Lambda(function)]
        )
    )


def test_planted_faults_are_found_in_each_step():
    def faulty(x):
        in_float64 = tf.cast(tf.sin(tf.cast(x, tf.float64)), x.dtype)
        return in_float64 + tf.cast(tf.reduce_sum(tf.where(x > 0)), x.dtype)

    assert device_check.compile_faults(planted(faulty)) == [
        f"the {step} step has {fault}"
        for step in ("train", "test", "predict")
        for fault in ("a dynamic shape", "float64")
    ]


def test_the_command_runs_compares_and_reports(monkeypatch, capsys):
    def on_host(x):
        return tf.ensure_shape(x + tf.numpy_function(lambda x: x, [tf.stop_gradient(x)], x.dtype), x.shape)

    def unlike_the_cpu(x):  # These normals differ with and without XLA.
        return x + tf.cast(tf.random.stateless_normal([CLASSES], [0, 0]), x.dtype)

    cases = {"good": LAYERS["MCDropout"], "host": planted(on_host), "unlike": planted(unlike_the_cpu)}
    monkeypatch.setattr(device_check, "layer_cases", lambda: cases)
    assert device_check.main(only=list(cases)) == 1
    printed = capsys.readouterr().out
    assert "ok    good\n" in printed
    assert "FAIL  host: " in printed
    assert "FAIL  unlike: its mean is" in printed
    assert printed.endswith("1 passed, 2 failed\n")
    with pytest.raises(RunError, match="got absent"):
        device_check.main(only=["absent"])
