"""The worker for the other libraries: `peers.py keras3`, or `peers.py legacy` under TF_USE_LEGACY_KERAS=1."""

import functools
import itertools
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import common
import numpy as np
import tensorflow as tf
from common import BATCH, DRAWS, EXAMPLES, MEMBERS, RAW_SCALE, Variant, kernel

keras = tf.keras
Parts = Callable[[], dict[str, Any]]  # The arguments of `common.build`.
_ESTIMATORS = ("Reparameterization", "LocalReparameterization")  # Flipout is the first, and a product more.
_RAW = keras.initializers.Constant(RAW_SCALE)


def _gp_head(layer: Any) -> dict[str, Any]:
    frequencies = keras.initializers.RandomNormal(stddev=1 / common.LENGTH_SCALE)
    head = layer(
        10,
        normalize_input=False,
        gp_cov_momentum=-1,
        gp_cov_ridge_penalty=1.0,
        custom_random_features_initializer=frequencies,
    )
    return {"head": lambda x: head(x)[0]}


def _dropout() -> dict[str, Any]:
    return {"drop": lambda x: keras.layers.Dropout(common.RATE)(x, training=True)}


def legacy_layers() -> dict[str, dict[str, Parts]]:
    """For each method, each library's layers."""
    sys.modules["edward2.numpy"] = None  # type: ignore[assignment]  # PyPI's edward2 fails to import it.
    import edward2 as ed
    import tensorflow_probability as tfp

    def edward(family: str, options: Callable[[], dict[str, Any]]) -> Parts:
        def swapped(stock: str) -> Any:
            return lambda *args, **given: getattr(ed.layers, stock + family)(*args, **given, **options())

        return lambda: {"dense": swapped("Dense"), "conv": swapped("Conv2D")}

    def normal(mean: Any) -> Any:
        return ed.initializers.TrainableNormal(mean_initializer=mean, stddev_initializer=_RAW)

    def mean_field() -> dict[str, Any]:
        divergence = ed.regularizers.NormalKLDivergence(scale_factor=1 / EXAMPLES)
        return {"kernel_initializer": normal(kernel), "kernel_regularizer": divergence}

    def factors(random: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"ensemble_size": MEMBERS, "kernel_initializer": kernel}
        for side in "alpha", "gamma":
            options[f"{side}_initializer"] = normal("ones") if random else "ones"
            if random:
                options[f"{side}_regularizer"] = ed.regularizers.NormalKLDivergence(
                    1.0, 0.1, 1 / EXAMPLES / MEMBERS
                )
        return options

    def tfp_layers(family: str) -> Parts:
        options = {
            "kernel_posterior_fn": tfp.layers.default_mean_field_normal_fn(False, kernel, _RAW),
            "bias_posterior_fn": tfp.layers.default_mean_field_normal_fn(True, "zeros"),
            "kernel_divergence_fn": lambda q, p, _: tfp.distributions.kl_divergence(q, p) / EXAMPLES,
        }
        return lambda: {"dense": functools.partial(getattr(tfp.layers, f"Dense{family}"), **options)}

    return {
        "dropout": {"tf-keras": _dropout},
        "mean-field": {f"tfp.layers {family}": tfp_layers(family) for family in _ESTIMATORS}
        | {f"edward2 {family}": edward(family, mean_field) for family in _ESTIMATORS[:1]},
        "rank-1": {"edward2": edward("Rank1", lambda: factors(True))},
        "batch-ensemble": {"edward2": edward("BatchEnsemble", lambda: factors(False))},
        "gp": {"edward2": lambda: _gp_head(ed.layers.RandomFeatureGaussianProcess)},
    }


def keras3_layers() -> dict[str, dict[str, Parts]]:
    from keras_proba import layers

    def mean_field(family: str) -> Parts:
        options = {"kernel_loc_initializer": kernel, "kernel_untransformed_scale_initializer": _RAW}
        options |= {"bias_initializer": "zeros", "kl_weight": 1 / EXAMPLES}
        return lambda: {"dense": functools.partial(getattr(layers, f"Dense{family}"), **options)}

    return {
        "plain": {"Keras": dict},
        "dropout": {"Keras": _dropout},
        "mean-field": {f"keras-proba {family}": mean_field(family) for family in _ESTIMATORS},
        "gp": {"keras-proba": lambda: _gp_head(layers.RandomFeatureGaussianProcess)},
    }


def draws(parts: Parts, name: str, method: str, rows: int, exported: bool, tiled: bool, xla: bool) -> Variant:
    network, x = common.build(keras, name, **parts()), tf.constant(common.data(name, rows)[0])
    count = 1 if method == "plain" else DRAWS
    copies = count if tiled else MEMBERS if method == "rank-1" else 1

    def predict(x: tf.Tensor) -> Any:
        def once(_: Any) -> tf.Tensor:
            return tf.nn.softmax(network(tf.concat([x] * copies, 0), training=method == "dropout"))

        found = once(0) if copies == count else tf.map_fn(once, tf.range(count // copies), tf.float32)
        return list(tf.nn.moments(tf.reshape(found, [count, rows, 10]), 0))

    function = tf.function(predict, [tf.TensorSpec(x.shape)], autograph=False, jit_compile=xla)
    if not exported:
        return Variant(lambda: function(x), common.moments)
    module = tf.Module()
    module.function, module.variables_ = function, list(function.get_concrete_function().variables)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, function)
        served = tf.saved_model.load(folder).signatures["serving_default"]
    return Variant(lambda: served(x), lambda r: common.moments((r["output_0"], r["output_1"])))


def fit(parts: Parts, name: str, method: str, steps: int, epochs: int, xla: bool) -> Variant:
    network, callbacks = common.build(keras, name, **parts()), []
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(
        keras.optimizers.Adam(common.LEARNING_RATE), loss, jit_compile=xla, steps_per_execution=steps
    )
    copies = MEMBERS if method in ("rank-1", "batch-ensemble") else 1
    x, y = (np.concatenate([part] * copies) for part in common.data(name, steps * BATCH // copies))
    check = common.last_loss
    if method == "gp":
        head = network.layers[-1]
        features = keras.Model(network.input, head.input)
        callbacks.append(
            keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: head.reset_covariance_matrix())
        )

        def check(_: Any) -> list[float]:
            return [float(np.diag(head(features(x[:BATCH]), training=False)[1]).mean())]

    return Variant(lambda: network.fit(x, y, BATCH, epochs, verbose=0, callbacks=callbacks), check)


def variants(
    *, name: str, method: str, rows: int = 0, exported: bool = False, steps: int = 0, epochs: int = 1
) -> dict[str, Callable[[], Variant]]:
    found: dict[str, Callable[[], Variant]] = {}
    libraries = {"legacy": legacy_layers, "keras3": keras3_layers}[sys.argv[1]]().get(method, {})
    # On a CPU, XLA's convolutions are slower, and compiling a Wide-ResNet to see so takes minutes.
    for (library, parts), xla in itertools.product(
        libraries.items(), (False,) if name == "wrn" else (False, True)
    ):
        label = library + ", XLA" * xla
        if steps:
            found[label] = functools.partial(fit, parts, name, method, steps, epochs, xla)
        elif method != "mean-field" or library.endswith(" Reparameterization"):
            # A tiled batch would share one drawn kernel, and so be a single draw.
            for tiled in (False,) if method in ("mean-field", "plain") else (False, True):
                how = (parts, name, method, rows, exported, tiled, xla)
                found[label + ", tiled" * tiled] = functools.partial(draws, *how)
    return found


if __name__ == "__main__":
    common.serve(variants)
