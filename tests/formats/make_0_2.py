"""Made the files in `0.2/`, one for each kind of saved thing that version 0.2 added.

`python -m tests.formats.make_0_2 FOLDER` writes into a new folder. With the extra `hub`, and `backbones` as
a second argument, it writes the models on backbones.
"""

import contextlib
import string
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import bayesian_layers as bl
from bayesian_layers.experiments.cli import main
from tests.layers import test_layer_contract as core

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3)).astype("float32")
CLASSES, COUNTS = np.arange(60) % 3, RANDOM.poisson(3, 60) + 1.0
RUN = [
    "run",
    "--data",
    "homes.csv",
    "--method",
    "auto",
    "--epochs",
    "2",
    "--conformal",
    "0.5",
    "--out",
    "run",
]


def small(method="mfvi"):
    return bl.BayesianModel(bl.models.mlp([3], 3, hidden_units=[4], method=method), "categorical", samples=4)


def layers():
    names = ["GRUCellRank1", "LSTMCellFlipout", "Conv2DTransposeFlipout", "SeparableConv2DRank1"]
    names += ["EinsumDenseRank1", "MultiHeadAttentionFlipout", "Conv2DLoRAEnsemble", "LatentGaussian"]
    network = core.functional(names)
    yield (
        "layers",
        bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0), samples=3),
        core.all_inputs(3, names),
    )

    inputs = keras.Input((4, 3))
    mixed = keras.layers.MultiHeadAttention(1, 2, dropout=0.2)(inputs, inputs)
    stock = keras.Model(inputs, keras.layers.Dense(3)(keras.layers.GRU(2, dropout=0.2)(mixed)))
    network = bl.models.convert(stock, "mc-dropout").network
    yield "converted", bl.BayesianModel(network, "categorical", samples=4), X[:12].reshape(3, 4, 3)

    unet = bl.models.unet((None, None, 1), 2, filters=(2, 2), method="mc-dropout")
    model = bl.BayesianModel(unet, bl.likelihoods.Categorical(ignore_class=255), samples=2)
    images = RANDOM.normal(size=(20, 4, 4, 1)).astype("float32")
    bl.calibration.fit_miss_rate(model, images, (images[..., 0] > 0) * 1, rate=0.3)
    yield "unet", model, images[:3]


def likelihoods():
    names = ["poisson", "negative-binomial", "student-t", "log-normal", "gamma", "mixture", "quantiles"]
    each = {name.replace("-", "_"): bl.likelihoods.get(name) for name in [*names, "multivariate-normal"]}
    each["noisy"] = bl.likelihoods.HeteroscedasticCategorical(rank=1, noise_samples=4)
    inputs = keras.Input((3,))
    hidden = bl.MCDropout(0.3)(inputs)
    outputs = {name: keras.layers.Dense(one.units(2))(hidden) for name, one in each.items()}
    yield "likelihoods", bl.BayesianModel(keras.Model(inputs, outputs), each, samples=2), X[:3]


def stages():
    model = small()
    bl.calibration.fit_conformal(model, X, CLASSES, level=0.7, score="aps", by="class")
    bl.evaluation.NearestNeighbors(model, X[:30]).attach(X[30:])
    yield "sets-and-neighbors", model, X[:3]

    model = small()
    bl.evaluation.RelativeMahalanobis(model, X[:30], CLASSES[:30]).attach(X[30:])
    yield "relative-mahalanobis", model, X[:3]

    model = bl.BayesianModel(bl.models.mlp([3], 2, hidden_units=[4]), "heteroscedastic")
    bl.calibration.fit_conformal(model, X[:40], COUNTS[:40], score="quantile", adapt=0.01)
    bl.calibration.update_conformal(model, X[40:], COUNTS[40:])
    yield "adaptive-intervals", model, X[:3]


def posteriors():
    student = bl.models.mlp([3], 4, hidden_units=[])
    yield "student", bl.inference.distill(small(), student, X, epochs=1), X[:3]

    model = small("deterministic")
    model.compile(bl.inference.IVON(num_examples=len(X)))
    model.fit(X, CLASSES, verbose=0)
    yield "ivon-in-training", model, X[:3]

    for name, kernel in ("ntk", bl.kernels.NTK()), ("brownian", bl.kernels.Brownian()):
        x = np.abs(X[:12, :1])
        yield name, bl.gp.regression(x, COUNTS[:12], kernel=kernel, num_features=8), x[:3]


def backbones():
    import keras_hub

    with tempfile.TemporaryDirectory() as folder:
        keras_hub.models.ViTBackbone((8, 8, 3), (4, 4), 1, 1, 3, 4).save_to_preset(folder)
        keras_hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 255).save_to_preset(folder)
        backbone = bl.models.Backbone.load(folder)
    images = RANDOM.integers(256, size=(3, 6, 5, 3)).astype("float32")
    yield "image", backbone.with_head(small()), images
    network = bl.models.pretrained(backbone, 3, method="lora-ensemble", ensemble_size=2, rank=1)
    for weight in network.trainable_weights:
        weight.assign(RANDOM.normal(size=weight.shape))
    yield "image-lora", bl.BayesianModel(network, "categorical"), images

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    with tempfile.TemporaryDirectory() as folder:
        keras_hub.models.DistilBertBackbone(len(vocabulary), 1, 1, 3, 4).save_to_preset(folder)
        keras_hub.tokenizers.DistilBertTokenizer(vocabulary, lowercase=True).save_to_preset(folder)
        backbone = bl.models.Backbone.load(folder, max_length=8)
    yield "text", backbone.with_head(small()), np.array(["a b", "C", "d e f"])


def run_folder():
    Path("homes.csv").write_bytes(Path(__file__).with_name("1").joinpath("homes.csv").read_bytes())
    assert main(RUN) == 0
    Path("run/.lock").unlink()
    with open("predicted.csv", "w") as file, contextlib.redirect_stdout(file):
        assert main(["predict", "run/auto", "homes.csv"]) == 0


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    Path(sys.argv[1]).mkdir()
    makers = [backbones] if sys.argv[2:] else [layers, likelihoods, stages, posteriors]
    with contextlib.chdir(sys.argv[1]):  # So that no path of this machine is stored.
        for name, model, x in (made for make in makers for made in make()):
            model.save(f"{name}.keras")
            np.savez(f"{name}.npz", *keras.tree.flatten(x), **model.predict(x, verbose=0))
        if not sys.argv[2:]:
            run_folder()
