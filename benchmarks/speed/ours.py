"""The worker for this package, through the calls that users make."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import common
import keras
import numpy as np
import tensorflow as tf
from common import BATCH, DRAWS, MEMBERS, Variant, kernel

import bayesian_layers as bl
from bayesian_layers.models.networks.fused_norm import FusedBatchNormalization


def network(name: str, method: str, layer: str = "Reparameterization") -> keras.Model:
    normal = {"posterior": bl.posteriors.Normal(initial_scale=common.SCALE), "num_examples": common.EXAMPLES}
    ones = {"factor_initializer": "ones", "ensemble_size": MEMBERS}

    def swapped(stock: str, family: str, options: dict[str, Any]) -> Any:
        return functools.partial(getattr(bl, stock + family), kernel_initializer=kernel, **options)

    families = {
        "mean-field": (layer, normal),
        "rank-1": ("Rank1", normal | ones | {"prior": bl.priors.Normal(1, 0.1)}),
        "batch-ensemble": ("BatchEnsemble", ones),
    }
    if method in families:
        conv = swapped("Conv2D", *families[method]) if name != "mlp" else None
        # The command's Wide-ResNet has TensorFlow's fused kernel, as every network on legacy Keras does.
        dense = swapped("Dense", *families[method])
        return common.build(keras, name, dense, conv, norm=FusedBatchNormalization)
    parts = {
        "plain": dict,
        "dropout": lambda: {"drop": lambda x: bl.MCDropout(common.RATE)(x)},
        "random head": lambda: {"head": swapped("Dense", layer, normal)(10)},
        "gp": lambda: {
            "head": bl.RandomFeatureGaussianProcess(10, length_scale=common.LENGTH_SCALE, amplitude=1.0)
        },
    }
    return common.build(keras, name, **parts[method]())


def draws(name: str, method: str, rows: int, exported: bool) -> Variant:
    model, (x, y) = (
        bl.BayesianModel(network(name, method), "categorical", samples=DRAWS),
        common.data(name, rows),
    )
    if method == "gp":
        model.fit_posterior(x, y)
    if not exported:
        return Variant(lambda: ((p := model.predictive(x)).mean, p.epistemic_variance), common.moments)
    with tempfile.TemporaryDirectory() as folder:
        model.export(f"{folder}/1")
        served, tensor = tf.saved_model.load(f"{folder}/1").signatures["serving_default"], tf.constant(x)
    return Variant(lambda: served(tensor), lambda r: common.moments((r["mean"], r["epistemic_variance"])))


def fit(name: str, method: str, steps: int, epochs: int, members: int, layer: str, xla: bool) -> Variant:
    networks = [network(name, method, layer) for _ in range(members)]
    for weight in (each.weights[-1] for each in networks[1:]):  # Equal members would be warned about.
        weight.assign(np.random.default_rng().normal(0, 1e-6, weight.shape))
    model = bl.BayesianModel(networks if members > 1 else networks[0], "categorical")
    model.compile(keras.optimizers.Adam(common.LEARNING_RATE), jit_compile=xla, steps_per_execution=steps)
    # The model repeats its batch for the members, so that the network sees as many rows as the peer's.
    batch = BATCH // MEMBERS if method in ("rank-1", "batch-ensemble") else BATCH
    x, y = common.data(name, steps * batch)

    def variance(_: Any) -> list[float]:
        return [float(np.mean(model.predictive(x[:BATCH]).parameters.latent_variance))]

    return Variant(
        lambda: model.fit(x, y, batch, epochs, verbose=0), variance if method == "gp" else common.last_loss
    )


def variants(
    *,
    name: str,
    method: str,
    rows: int = 0,
    exported: bool = False,
    steps: int = 0,
    epochs: int = 1,
    members: int = 1,
) -> dict[str, Callable[[], Variant]]:
    if rows:
        return {"export" if exported else "predictive": lambda: draws(name, method, rows, exported)}
    layer = "LocalReparameterization"
    return {
        f"fit{', XLA' * xla}": functools.partial(fit, name, method, steps, epochs, members, layer, xla)
        for xla in ((False,) if name == "wrn" else (False, True))
    }


if __name__ == "__main__":
    common.serve(variants)
