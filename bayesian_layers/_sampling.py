"""From a network to draws of the likelihood's parameters."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesian_layers._compat.private import is_squashed, layers_of
from bayesian_layers._draws.hoisting import DrawGraph, Tensors
from bayesian_layers._draws.noise import Draw
from bayesian_layers._inputs.empty import on_any_rows
from bayesian_layers.layers import DeepEnsemble
from bayesian_layers.likelihoods import Categorical, Likelihood
from bayesian_layers.predictive import Parameters

REUSE_BYTES = 192 * 2**20  # Making them takes as much again, for a moment.

_NOT_LOGITS = (
    "Expected the network to return logits, but it ends in a softmax or sigmoid and so returns "
    "probabilities. Remove that activation. For a trained network, "
    '`bl.models.convert(network, "deterministic").network` is a copy without it.'
)


def networks_of(network: keras.Layer) -> list[keras.Layer]:
    """The members of a deep ensemble, or the network alone."""
    networks = list(network.members) if isinstance(network, DeepEnsemble) else [network]
    if any(layers_of(member, DeepEnsemble) for member in networks):
        raise ValueError(
            "Expected a DeepEnsemble to be the whole network, but received one inside another model. "
            "Move the surrounding layers into each member."
        )
    return networks


def ensemble_size_of(network: keras.Layer) -> int:
    """The number of members within each network: the `ensemble_size` on which its layers agree."""
    layers = layers_of(network, keras.Layer)
    sizes = {layer.ensemble_size: layer.name for layer in layers if hasattr(layer, "ensemble_size")}
    if len(sizes) > 1:
        found = ", ".join(f"{size} in '{name}'" for size, name in sizes.items())
        raise ValueError(f"Expected one `ensemble_size` in all layers. Received: {found}. Make them equal.")
    return next(iter(sizes), 1)


def checked_outputs(outputs: Any, likelihood: Likelihood) -> tf.Tensor:
    """A network's outputs as float32 `[rows, ..., width]`, if the likelihood can take them."""
    if isinstance(outputs, list | tuple) and len(outputs) == 1:
        (outputs,) = outputs
    if not tf.is_tensor(outputs):
        raise ValueError(
            f"Expected the network to return one tensor. Received: {outputs!r}. Concatenate them."
        )
    if likelihood.is_classification and is_squashed(outputs):
        raise ValueError(_NOT_LOGITS)
    outputs = tf.cast(outputs, tf.float32)
    return outputs[:, None] if len(outputs.shape) == 1 else outputs


def doubled(x: Any) -> Any:
    """The rows twice over: oneDNN convolves one image a hundred times more slowly than two."""
    return tf.nest.map_structure(lambda part: tf.concat([part, part], 0), x)


def trial_outputs(network: keras.Layer, likelihood: Likelihood, x: Any) -> tf.Tensor:
    """One draw of one row, with no tracing. It builds the network, and leaves no other mark on it."""
    with Draw(tf.constant(0), tf.constant(0), trial=True).active():
        if not all(layer.built for layer in layers_of(network, keras.Layer)):
            network(tf.nest.map_structure(lambda t: keras.KerasTensor((None, *t.shape[1:]), t.dtype.name), x))
        with keras.StatelessScope():
            outputs = checked_outputs(network(doubled(x), training=False), likelihood)[:1]
    if isinstance(likelihood, Categorical) and tf.executing_eagerly():  # A softmax that is not Keras's own.
        values = outputs.numpy()
        if values.shape[-1] > 1 and (values > 0).all() and (abs(values.sum(-1) - 1) < 1e-6).all():
            raise ValueError(_NOT_LOGITS)
    return outputs


class NetworkDraws(NamedTuple):
    """One network's traced draw, and how many of them to make."""

    graph: DrawGraph
    draws: int


def trace_draws(
    network: keras.Layer, like: Any, read: Callable[[Any, Draw], Tensors], *, samples: int, position: int = 0
) -> NetworkDraws:
    """Traces what `read(outputs, draw)` takes from a draw of one network, for inputs `like` these.

    `samples` is rounded up to a multiple of the ensemble size; without noise, each member runs once.
    """
    draws: list[Draw] = []

    def one_draw(x: Any, seed: tf.Tensor, index: tf.Tensor) -> Tensors:
        with Draw(seed, index, network=position).active() as draw:
            draws.append(draw)
            return read(network(x, training=False), draw)

    graph, members = DrawGraph(one_draw, like), ensemble_size_of(network)
    return NetworkDraws(graph, members * math.ceil(samples / members) if draws[0].noisy else members)


Prepared = list[Tensors]  # For each network, the results that serve every batch.


class Sampler:
    """The predictive's parameters for batches `like` one. Draw s belongs to member s % members.

    What the rows do not affect, such as the drawn kernels, can be made once by `prepare`, up to
    `REUSE_BYTES` of it. It stays right for as long as the seed and the `fingerprint` stay the same.
    """

    def __init__(self, network: keras.Layer, likelihood: Likelihood, like: Any, samples: int) -> None:
        def read(outputs: Any, draw: Draw) -> Tensors:
            found = {"draws": checked_outputs(outputs, likelihood)}
            if likelihood.has_closed_form and hasattr(outputs, "gaussian_moments"):
                found["mean"], found["variance"] = outputs.gaussian_moments
            return found

        self._likelihood, networks = likelihood, networks_of(network)
        each = math.ceil(samples / len(networks))
        self._draws = [
            trace_draws(net, like, read, samples=each, position=i) for i, net in enumerate(networks)
        ]

    @functools.cached_property
    def reused(self) -> list[list[str]]:
        """For each network, the names of what `prepare` makes."""
        chosen: list[list[str]] = [[] for _ in self._draws]
        left = REUSE_BYTES
        for names, (graph, count) in zip(chosen, self._draws, strict=True):
            for name, size in graph.reusable(count):
                if size <= left:
                    names.append(name)
                    left -= size
        return chosen

    def prepare(self, seed: tf.Tensor) -> Prepared:
        pairs = zip(self._draws, self.reused, strict=True)
        return [graph.prepare(names, seed, count) for (graph, count), names in pairs]

    def fingerprint(self) -> tf.Tensor:
        """A hash of every bit of the weights that `prepare` reads."""
        pairs = zip(self._draws, self.reused, strict=True)
        weights = [weight for (graph, _), names in pairs for weight in graph.weights_behind(names)]
        return tf.stack([tf.fingerprint(weight[None]) for weight in [tf.zeros([1]), *weights]])

    def parameters(self, x: Any, seed: tf.Tensor, prepared: Prepared | None = None) -> Parameters:
        return on_any_rows(lambda rows: self._parameters(rows, seed, prepared), x, may_be_empty=True)

    def _parameters(self, x: Any, seed: tf.Tensor, prepared: Prepared | None) -> Parameters:
        likelihood, pairs = self._likelihood, zip(self._draws, prepared or itertools.repeat({}), strict=False)
        found = [graph.run(x, seed, count, own) for (graph, count), own in pairs]
        draws = likelihood.parameters(_interleave([one["draws"] for one in found]))
        if not any("mean" in one for one in found):
            return Parameters(draws)
        means = [one.get("mean", one["draws"]) for one in found]
        variances = [one.get("variance", 0.0) for one in found]
        mean = _interleave([m + tf.zeros_like(v) for m, v in zip(means, variances, strict=True)])
        variance = _interleave([v + tf.zeros_like(m) for m, v in zip(means, variances, strict=True)])
        return Parameters(draws, likelihood.parameters(mean, variance), likelihood.parameters(mean), variance)


def _interleave(members: list[tf.Tensor]) -> tf.Tensor:
    """Joins the members' `[rows, draws, ...]`, repeating the shorter ones so that all weigh the same."""
    if len(members) == 1:
        return members[0]
    count = math.lcm(*(member.shape[1] for member in members))
    stacked = tf.stack([tf.concat([member] * (count // member.shape[1]), 1) for member in members], 2)
    rows, _, _, *rest = keras.ops.shape(stacked)
    return tf.reshape(stacked, [rows, count * len(members), *rest])
