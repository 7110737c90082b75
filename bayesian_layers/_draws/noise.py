"""Where layers get their random numbers: fresh in training, a fixed function of the draw in inference."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesian_layers._compat.keras_calls import is_exporting
from bayesian_layers._compat.private import computed_once, is_under_xla
from bayesian_layers._compat.replicas import only_cpus
from bayesian_layers._draws.context import CallContext


class Noise:
    """A stream of float32 noise. Each request returns new, independent values."""

    shared_by_rows = False  # True where one value must serve every row of the batch.

    def uniform(self, shape: Any) -> tf.Tensor:
        raise NotImplementedError

    def normal(self, shape: Any) -> tf.Tensor:
        raise NotImplementedError

    def uniform_by_position(self, shape: Any) -> tf.Tensor:
        """Uniform values that do not change when `shape` grows, as a padded sequence's does."""
        return self.uniform(shape)

    def signs(self, shape: Any) -> tf.Tensor:
        return tf.where(self.uniform(shape) < 0.5, -1.0, 1.0)

    def cauchy(self, shape: Any) -> tf.Tensor:
        return tf.tan((math.pi - 1e-6) * (self.uniform(shape) - 0.5))

    def seed(self) -> tf.Tensor:
        """A seed for a TFP sampler. TFP's own noise differs with and without XLA, so keep it to training."""
        return tf.cast(self.uniform([2]) * 2.0**23, tf.int32)


class FreshNoise(Noise):
    """Noise from the state of a `SeedGenerator`, different on each replica."""

    def __init__(self, state: Callable[[], tf.Tensor]) -> None:
        self._state = state
        self._base: tf.Tensor | None = None
        self._requests = 0

    def seed(self) -> tf.Tensor:
        if self._base is None:  # Read late: a layer that needs no noise writes no state.
            self._base = tf.cast(self._state(), tf.int32)
        replica = tf.distribute.get_replica_context()
        replica_id = tf.cast(replica.replica_id_in_sync_group, tf.int32) if replica else 0
        self._requests += 1
        # Layers seeded 1, 2, 3... must not meet, so the offset moves the first word by a large odd step.
        return self._base + (replica_id * 4096 + self._requests) * tf.constant([1_640_531_527, 0])

    def uniform(self, shape: Any) -> tf.Tensor:
        if not _hashes_faster():
            return tf.random.stateless_uniform(shape, self.seed())
        first, second = tf.unstack(tf.bitcast(self.seed(), tf.uint32))
        key = scrambled(first + scrambled(second))
        places = _positions(tf.reduce_prod(tf.convert_to_tensor(shape, tf.int32)))
        bits = scrambled(scrambled(tf.bitwise.bitwise_xor(places, key)) + scrambled(key + first))
        return tf.reshape(_open_unit_interval(bits), shape)

    def normal(self, shape: Any) -> tf.Tensor:
        if _hashes_faster():
            return computed_once(tf.math.ndtri(self.uniform(shape)))
        return tf.random.stateless_normal(shape, self.seed())

    def cauchy(self, shape: Any) -> tf.Tensor:
        values = super().cauchy(shape)
        return computed_once(values) if _hashes_faster() else values


def _hashes_faster() -> bool:
    """On a CPU, XLA's own generators take 2 to 10 times as long as a hash of each position."""
    return is_under_xla() and only_cpus()


class DrawNoise(Noise):
    """Noise that depends on (seed, draw, stream) alone.

    It is made from raw Philox bits, the one source on which TensorFlow's kernels and XLA agree.
    """

    shared_by_rows = True

    def __init__(self, draw: "Draw", stream: int) -> None:
        self._draw = draw
        self._stream = stream
        self._requests = 0

    def _bits(self, shape: Any) -> tf.Tensor:
        draw = self._draw
        draw.noisy = True
        self._requests += 1
        # Philox counts up from the low word, so requests start 2^40 blocks apart.
        low = tf.constant(self._requests << 40, tf.int64)
        high = tf.cast(draw.index, tf.int64) + ((draw.network << 48) + (self._stream << 28))
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=tf.convert_to_tensor(shape, tf.int32),
            key=tf.bitcast(tf.reshape(tf.cast(draw.seed, tf.int64), [1]), tf.uint64),
            counter=tf.bitcast(tf.stack([low, high]), tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.uint32,
        )

    def uniform(self, shape: Any) -> tf.Tensor:
        return _open_unit_interval(self._bits(shape))

    def normal(self, shape: Any) -> tf.Tensor:
        return tf.math.ndtri(self.uniform(shape))

    def uniform_by_position(self, shape: Any) -> tf.Tensor:
        bits = self._bits([])
        for size in shape:
            bits = scrambled(tf.bitwise.bitwise_xor(bits[..., None], scrambled(_positions(size))))
        return _open_unit_interval(bits)


def uniform_of_rows(x: Any, seed: int) -> tf.Tensor:
    """One uniform number for each row, from its bits and the seed. Zeros at its end change nothing."""
    key = scrambled(tf.constant(seed % 2**32, tf.uint32) + 1)
    for part in tf.nest.flatten(x):
        numbers = tf.strings.to_hash_bucket_fast(part, 2**24) if part.dtype == tf.string else part
        size = tf.reduce_prod(tf.shape(part)[1:])
        bits = tf.bitcast(tf.reshape(tf.cast(numbers, tf.float32), [tf.shape(part)[0], size]), tf.uint32)
        terms = scrambled(bits * (2 * _positions(size) + 1))
        key = scrambled(key + tf.bitcast(tf.reduce_sum(tf.bitcast(terms, tf.int32), 1), tf.uint32))
    return _open_unit_interval(key)


def _positions(size: Any) -> tf.Tensor:
    return tf.bitcast(tf.range(1, size + 1), tf.uint32)


def scrambled(bits: tf.Tensor) -> tf.Tensor:
    """The finaliser of MurmurHash3: each input bit flips each output bit half of the time."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, tf.constant(shift, tf.uint32)))
        bits = bits * tf.constant(multiplier, tf.uint32)
    return bits


def _open_unit_interval(bits: tf.Tensor) -> tf.Tensor:
    top = tf.bitcast(tf.bitwise.right_shift(bits, tf.constant(9, tf.uint32)), tf.int32)
    return (tf.cast(top, tf.float32) + 0.5) * 2.0**-23


class NoNoise(Noise):
    """The centre of every distribution, under `set_stochastic(False)` or in a noise-free draw."""

    shared_by_rows = True

    def uniform(self, shape: Any) -> tf.Tensor:
        return tf.fill(shape, 0.5)

    def normal(self, shape: Any) -> tf.Tensor:
        return tf.zeros(shape)


def dropped(
    inputs: tf.Tensor, rate: float, mask_shape: Sequence[int | None] | None, noise: Noise
) -> tf.Tensor:
    """Dropout. In `mask_shape`, as in Keras's `noise_shape`, None is the inputs' own size."""
    if rate == 0 or isinstance(noise, NoNoise):
        return inputs
    sizes = list(keras.ops.shape(inputs))
    given: list[Any] = (
        [None] * len(sizes) if mask_shape is None else [*[1] * (len(sizes) - len(mask_shape)), *mask_shape]
    )
    shape = [size if wanted is None else wanted for size, wanted in zip(sizes, given, strict=True)]
    kept = noise.uniform_by_position(shape[1:] if noise.shared_by_rows else shape) >= rate
    outputs = inputs * (tf.cast(kept, inputs.dtype) * (1 / (1 - rate)))
    outputs.set_shape(inputs.shape)
    return outputs


def require_no_export(layer: keras.Layer, does: str) -> None:
    """Refuses Keras's own export of a layer that is making a single draw."""
    if is_exporting():
        raise ValueError(
            f"Keras's own export would serve a single draw: layer '{layer.name}' {does}. To serve the mean "
            "and the variance over draws, write `bl.BayesianModel(network).export(path)`."
        )


class GaussianOutput(NamedTuple):
    """A layer's output, and the mean and variance of its entries if they are to be used in closed form."""

    layer: keras.Layer
    sample: tf.Tensor
    moments: tuple[tf.Tensor, tf.Tensor] | None


@dataclasses.dataclass
class Draw(CallContext):
    """One function drawn from the posterior, while a network is being called for it.

    Attributes:
        seed: scalar integer tensor.
        index: scalar int32 tensor, the draw's number. An ensemble layer uses member `index % ensemble_size`.
        network: which network of a deep ensemble is running.
        trial: whether only the outputs' shape and kind matter, so that a layer may skip costly refinement.
        noise_free: whether every layer is to act as if its noise were off.
        noisy: whether any layer has asked for noise so far.
        layer_inputs: the inputs that layers have recorded so far, by the layer's `id`.
        noise_free_inputs: what each GP head's calls received in a noise-free draw, by the layer's `id`.
        constants: the outputs of frozen backbones, which a draw shares with its noise-free twin.
        gaussians: the outputs that layers have recorded so far.
        flags: the names and values that `flag_rows` has recorded so far.
        blur: what `blur_rows` has recorded.
        hidden, features: what `model/features.py` has recorded. The former has inputs of layers, with masks.
    """

    seed: tf.Tensor
    index: tf.Tensor
    network: int = 0
    trial: bool = False
    noise_free: bool = False
    noisy: bool = False
    layer_inputs: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)
    noise_free_inputs: dict[int, list[tf.Tensor]] = dataclasses.field(default_factory=dict)
    constants: dict[Hashable, tf.Tensor] = dataclasses.field(default_factory=dict)
    gaussians: list[GaussianOutput] = dataclasses.field(default_factory=list)
    flags: list[tuple[str, tf.Tensor]] = dataclasses.field(default_factory=list)
    blur: tf.Tensor | None = None
    hidden: list[tuple[tf.Tensor, tf.Tensor | None]] = dataclasses.field(default_factory=list)
    features: tf.Tensor | None = None
    _streams: dict[Hashable, int] = dataclasses.field(default_factory=dict)

    def noise(self, owner: object = None) -> Noise:
        """The noise of `owner`, the same on each request in this draw; without an owner, a new stream.

        Streams are numbered in the order of first use, so they survive saving, renaming and rebuilding.
        """
        if self.noise_free:
            return NoNoise()
        key = object() if owner is None else id(owner)
        return DrawNoise(self, self._streams.setdefault(key, len(self._streams)))

    def gaussian_of(self, outputs: tf.Tensor) -> GaussianOutput | None:
        """The record of the layer that returned this very tensor, if it made one."""
        return next((record for record in self.gaussians if record.sample is outputs), None)


def current_draw() -> Draw | None:
    """The draw that `BayesianModel` is making, or None in training and in a bare network."""
    return Draw.current()


UNREADABLE = "unreadable"  # The flag of a row from which the network has read nothing, such as a blank text.


def flag_rows(name: str, rows: tf.Tensor) -> None:
    """Adds a Boolean output to `predict` and the exports: whether any layer, in any draw, flagged the row."""
    if draw := current_draw():
        draw.flags.append((name, rows))


def blur_rows(costs: tf.Tensor) -> None:
    """Widens each row by `Likelihood.blurred`. `costs` has each target's shift, and then its variance."""
    if draw := current_draw():
        draw.blur = costs
