"""Many draws of one network, or of a deep ensemble's."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of, undoing_failed_build
from bayesian_layers._draws.hoisting import LOOP, DrawGraph, Runner, Tensors
from bayesian_layers._draws.noise import Draw
from bayesian_layers._draws.stock_layers import as_in_model
from bayesian_layers._inputs.empty import on_any_rows

REUSE_BYTES = 192 * 2**20  # Making them takes as much again, for a moment.

Read = Callable[[keras.Layer, Any, Draw], Tensors]  # (a network, its outputs, the draw) -> `[rows, ...]`
Prepared = list[Tensors]  # For each network, the results that serve every batch.


def ensemble_size_of(network: keras.Layer) -> int:
    """The number of members within each network: the `ensemble_size` on which its layers agree."""
    layers = layers_of(network, keras.Layer)
    sizes = {layer.ensemble_size: layer.name for layer in layers if hasattr(layer, "ensemble_size")}
    if len(sizes) > 1:
        found = ", ".join(f"{size} in '{name}'" for size, name in sizes.items())
        raise ValueError(f"Expected one `ensemble_size` in all layers. Received: {found}. Make them equal.")
    return next(iter(sizes), 1)


def doubled(x: Any) -> Any:
    """The rows twice over: oneDNN convolves one image a hundred times more slowly than two."""
    return tf.nest.map_structure(lambda part: tf.concat([part, part], 0), x)


def trial_draw(network: keras.Layer, x: Any) -> tuple[Any, Draw]:
    """The outputs for `doubled(x)`, with no tracing. It builds the network, and leaves no other mark."""
    with Draw(tf.constant(0), tf.constant(0), trial=True).active() as draw, undoing_failed_build(network):
        if not all(layer.built for layer in layers_of(network, keras.Layer)):
            network(tf.nest.map_structure(lambda t: keras.KerasTensor((None, *t.shape[1:]), t.dtype.name), x))
        with keras.StatelessScope(), as_in_model(network):
            return network(doubled(x), training=False), draw


def _noise_free_inputs(network: keras.Layer, x: Any, draw: Draw) -> dict[int, list[tf.Tensor]]:
    """What the network's GP heads receive with the noise off; nothing unless it also has random layers."""
    layers = [layer for layer in layers_of(network, keras.Layer) if getattr(layer, "stochastic", False)]
    heads = [layer for layer in layers if getattr(layer, "noise_free_posterior", False)]
    if not heads or not any(hasattr(layer, "seed_generator") for layer in layers if layer not in heads):
        return {}
    with Draw(
        draw.seed, draw.index, draw.network, noise_free=True, constants=draw.constants
    ).active() as centre:
        network(x, training=False)
    return centre.noise_free_inputs


def call_in_draw(network: keras.Layer, x: Any, draw: Draw) -> Any:
    """What the network returns in one draw. A loop over this is what `Draws` computes with less work."""
    if not draw.noise_free:
        draw.noise_free_inputs = _noise_free_inputs(network, x, draw)
    with draw.active():
        return network(x, training=False)


class Draws:
    """Traces what `read` takes from a draw of each network, for inputs `like` these.

    The networks share the `samples`. Each one's share is rounded up to a multiple of its ensemble size, and
    draw s belongs to member s % members. Without noise, each member runs once.

    What the rows do not affect, such as the drawn kernels, can be made once by `prepare`, up to
    `REUSE_BYTES` of it. It stays right for as long as the seed and the `fingerprint` stay the same.

    Args:
        first: the first network's place in its ensemble, on which its noise depends.
        noise_free: turns every layer's noise off, which leaves one draw for each member.
        dropout: leaves Keras's own dropout on.
    """

    def __init__(
        self,
        networks: Sequence[keras.Layer],
        like: Any,
        read: Read,
        samples: int,
        *,
        first: int = 0,
        noise_free: bool = False,
        dropout: bool = False,
    ) -> None:
        def trace(network: keras.Layer, place: int) -> tuple[DrawGraph, int]:
            made: list[Draw] = []

            def one_draw(x: Any, seed: tf.Tensor, index: tf.Tensor) -> Tensors:
                made.append(draw := Draw(seed, index, network=place, noise_free=noise_free))
                returned = call_in_draw(network, x, draw)
                with draw.active():
                    return read(network, returned, draw)

            with as_in_model(network, dropout=dropout):
                graph, members = DrawGraph(one_draw, like), ensemble_size_of(network)
            return graph, members * (math.ceil(samples / len(networks) / members) if made[0].noisy else 1)

        self._traced = [trace(network, place) for place, network in enumerate(networks, first)]
        self.count = sum(count for _, count in self._traced)

    @functools.cached_property
    def reused(self) -> list[list[str]]:
        """For each network, the names of what `prepare` makes."""
        chosen: list[list[str]] = [[] for _ in self._traced]
        left = REUSE_BYTES
        for names, (graph, count) in zip(chosen, self._traced, strict=True):
            for name, size in graph.reusable(count):
                if size <= left:
                    names.append(name)
                    left -= size
        return chosen

    @functools.cached_property
    def suit_one_row(self) -> bool:
        """Whether `ONE_ROW` can run them, after `prepare`."""
        pairs = zip(self._traced, self.reused, strict=True)
        return all(graph.can_batch(names, count) for (graph, count), names in pairs)

    def drawn_bytes(self) -> int:
        """The size of all that `prepare` would make if it had no limit."""
        return sum(size for graph, count in self._traced for _, size in graph.reusable(count))

    def prepare(self, seed: tf.Tensor) -> Prepared:
        pairs = zip(self._traced, self.reused, strict=True)
        return [graph.prepare(names, seed, count) for (graph, count), names in pairs]

    def fingerprint(self) -> tf.Tensor:
        """A hash of every bit of the weights that `prepare` reads."""
        pairs = zip(self._traced, self.reused, strict=True)
        weights = [weight for (graph, _), names in pairs for weight in graph.weights_behind(names)]
        return tf.stack([tf.fingerprint(weight[None]) for weight in [tf.zeros([1]), *weights]])

    def run(
        self, x: Any, seed: tf.Tensor, prepared: Prepared | None = None, runner: Runner = LOOP
    ) -> list[Tensors]:
        """Each network's results: `[rows, draws, ...]`, or `[rows, 1, ...]` if the draw has no effect."""

        def on_rows(rows: Any) -> list[Tensors]:
            pairs = zip(self._traced, prepared or itertools.repeat({}), strict=False)
            return [graph.run(rows, seed, count, own, runner) for (graph, count), own in pairs]

        return on_any_rows(on_rows, x, may_be_empty=runner.takes_no_rows)


def interleave(networks: list[tf.Tensor]) -> tf.Tensor:
    """Joins the networks' `[rows, draws, ...]`, repeating the shorter ones so that all weigh the same."""
    if len(networks) == 1:
        return networks[0]
    count = math.lcm(*(draws.shape[1] for draws in networks))
    stacked = tf.stack([tf.concat([draws] * (count // draws.shape[1]), 1) for draws in networks], 2)
    rows, _, _, *rest = keras.ops.shape(stacked)
    return tf.reshape(stacked, [rows, count * len(networks), *rest])
