"""The units that a model's network works in: the scaling of its targets, and the origins of its inputs."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.sources import Data
from bayesian_layers.layers.adapting import layers_to_adapt
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.likelihoods.numeric import Numeric, RealValued
from bayesian_layers.model import network_probes, stock
from bayesian_layers.model.first_fit import DataSample
from bayesian_layers.model.outputs import Outputs

_NEAR_ONE = 10.0  # The factor within which a network reaches its targets unaided.


class _Learned(NamedTuple):
    """The scalings that a network was trained under, and how many steps its own `fit` had made by then."""

    scalings: dict[str, tuple[type, dict[str, np.ndarray]]]
    origins: dict[int, np.ndarray]
    own_steps: int


# So that a network means the same in the next model that it is put in, such as an ensemble of several.
_BY_NETWORK: "weakref.WeakKeyDictionary[keras.Layer, _Learned]" = weakref.WeakKeyDictionary()


def pass_units_on(network: keras.Layer, copy: keras.Layer) -> None:
    """Tells that `copy` computes what `network` does, and so has its units."""
    if (learned := _units_of(network)) is not None:
        _BY_NETWORK[copy] = learned._replace(own_steps=0)


def _units_of(network: keras.Layer) -> _Learned | None:
    learned = _BY_NETWORK.get(network)
    return learned if learned and learned.own_steps == stock.own_steps(network) else None


class Units:
    """What a `fit` has learned of them belongs with the weights, so `as_arrays` goes wherever those do.

    Attributes:
        are_open: whether the model has yet to be fitted, so that they may still be learned.
    """

    def __init__(self, network: keras.Layer, outputs: Outputs, reader: Reader) -> None:
        self._networks, self._outputs, self._reader = networks_of(network), outputs, reader
        self._numeric = {name: one for name, one in outputs.likelihoods.items() if isinstance(one, Numeric)}
        self._regressions = [name for name, one in outputs.likelihoods.items() if not one.is_classification]
        self._given = {name: one.get_scaling() for name, one in self._numeric.items() if one.is_scaled}
        self.are_open, self._are_learned = True, False
        self._inherit()

    # Learning them.

    def learn(self, data: Data, *, may_scale: bool = True, trains_noise: bool = False) -> None:
        """Sets them if this is a new network's first `fit`.

        Args:
            trains_noise: an optimizer is about to, so a noise that has no value yet needs one to start from.
        """
        self.drop_if_retrained()
        is_new = self.are_open and not any(map(stock.own_steps, self._networks))
        adapts = is_new and any(map(layers_to_adapt, self._networks))
        scales = is_new and may_scale and not all(one.is_scaled for one in self._numeric.values())
        unset = [
            name
            for name, one in self._numeric.items()
            if trains_noise and one.trainable_weights and one.is_unfitted()
        ]
        if sample := self._sample(data, is_needed=adapts or scales or bool(unset)):
            self._are_learned |= sample.set_input_origins(is_new=is_new)
            sample.note_typical_inputs()
            if adapts:
                sample.adapt_layers()
            for name in self._regressions:
                self._are_learned |= sample.scale_target(name, is_new=scales, starts_noise=name in unset)
            data.check_afresh()
        for likelihood in self._numeric.values():  # Training moves the noise, so its correction is void.
            likelihood.set_scaling({"noise_factor": 1.0})
        self.are_open = False
        self._remember()

    def learn_if_far(self, data: Data, *, may_scale: bool) -> None:
        """For a first `train_on_batch`. One batch is a poor sample, so targets of a size near 1 are left."""
        for name in self._numeric:
            y = np.ma.masked_invalid(np.float64(next(data.batches()).for_output(name).y))
            sizes = np.sqrt(
                np.ma.filled(np.square(y).reshape(-1, y.shape[-1] if y.ndim > 1 else 1).mean(0), 1)
            )
            if ((sizes > _NEAR_ONE) | ((sizes > 0) & (sizes < 1 / _NEAR_ONE))).any():
                self.learn(data, may_scale=may_scale, trains_noise=True)
                return

    def require_unblurred(self, data: Data) -> None:
        """For a pass that trains nothing. Only a new exact GP can then be given origins."""
        is_new = self.are_open and all(map(network_probes.is_new_exact_gp, self._networks))
        if sample := self._sample(data, is_needed=False):
            learned = [sample.set_input_origins(is_new=is_new)]
            learned += [sample.set_target_origin(name, is_new=is_new) for name in self._regressions]
            if any(learned):
                data.check_afresh()
                self.are_open, self._are_learned = False, True
                self._remember()

    def _sample(self, data: Data, *, is_needed: bool) -> DataSample | None:
        """None where there is nothing to look at, as in a classifier of images."""
        specs = tf.nest.flatten(self._reader.signature.spec or tf.TensorSpec([None, None]))
        has_columns = any(spec.dtype == tf.float32 and len(spec.shape) <= 3 for spec in specs)
        if not (is_needed or has_columns or self._regressions):
            return None
        return DataSample(data, self._networks, self._outputs, self._reader, is_needed=is_needed)

    # Keeping them.

    def note_noise_correction(self) -> None:
        self._are_learned |= any((one.noise_factor != 1).any() for one in self._numeric.values())
        self._remember()

    def as_arrays(self) -> list[np.ndarray]:
        """What has been learned: each numeric likelihood's scaling, then each input's place and origins."""
        if not self._are_learned:
            return []
        scalings = [
            np.stack(np.broadcast_arrays(*one.get_scaling().values())) for one in self._numeric.values()
        ]
        origins = self._reader.signature.origins.items()
        return scalings + [np.concatenate([np.full_like(own[:1], place), own]) for place, own in origins]

    def are_arrays(self, arrays: Sequence[Any]) -> bool:
        """Whether `as_arrays` could have made these, as against the weights of a larger model."""
        sizes = [len(likelihood.no_scaling) for likelihood in self._numeric.values()]
        sizes += [3] * (len(arrays) - len(sizes))
        return 0 < len(arrays) == len(sizes) and [np.shape(a)[:1] for a in arrays] == [(n,) for n in sizes]

    def set_arrays(self, arrays: Sequence[np.ndarray]) -> None:
        """The inverse of `as_arrays`. With none, what was learned is forgotten."""
        if not arrays:
            self._forget()
            return
        for likelihood, rows in zip(self._numeric.values(), arrays, strict=False):
            likelihood.set_scaling(dict(zip(likelihood.no_scaling, np.asarray(rows), strict=False)))
        origins = [np.asarray(rows) for rows in arrays[len(self._numeric) :]]
        self._reader.signature.origins = {round(rows[0, 0]): rows[1:] for rows in origins}
        self.are_open, self._are_learned = False, True
        self._remember()

    def _forget(self) -> None:
        if self._are_learned:
            for name, likelihood in self._numeric.items():
                likelihood.set_scaling(self._given.get(name, likelihood.no_scaling))
                likelihood.is_scaled = name in self._given
            self._reader.signature.origins, self.are_open, self._are_learned = {}, True, False
            for network in self._networks:
                _BY_NETWORK.pop(network, None)

    def drop_if_retrained(self) -> None:
        """The network's own `fit` trains it on the raw data, after which it needs no scaling."""
        if self._are_learned and any(n in _BY_NETWORK and _units_of(n) is None for n in self._networks):
            scales = {name: one.target_scale for name, one in self._numeric.items() if one.weights}
            self._given = {}
            self._forget()
            for name, scale in scales.items():
                self._numeric[name].scale_noise(scale * np.ones(self._numeric[name].weights[0].shape))

    def _remember(self) -> None:
        scalings = {name: (type(one), one.get_scaling()) for name, one in self._numeric.items()}
        for network in self._networks if self._are_learned else ():
            _BY_NETWORK[network] = _Learned(
                scalings, self._reader.signature.origins, stock.own_steps(network)
            )

    def _inherit(self) -> None:
        found = [_units_of(network) for network in self._networks]
        if (first := next(filter(None, found), None)) is None:
            return
        self._reader.signature.origins, self._are_learned = first.origins, bool(first.origins)
        for name, likelihood in self._numeric.items():
            if likelihood.is_scaled or name not in first.scalings:
                continue
            kind, scaling = first.scalings[name]
            if issubclass(kind, RealValued) != isinstance(likelihood, RealValued):
                continue
            if not all(one and _agree(one.scalings[name][1], scaling) for one in found):
                raise ValueError(
                    "Expected members that were trained with one scaling of the targets, but each `fit` took "
                    "its own. Train them together, as a list, or give each `likelihood.scaled_to(y)` of the "
                    "same `y`."
                )
            likelihood.set_scaling({key: scaling[key] for key in likelihood.no_scaling if key in scaling})
            self.are_open, self._are_learned = False, True


def _agree(one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> bool:
    close = 1e-4 * one["target_scale"]
    return all((abs(one[key] - other[key]) <= close).all() for key in one if key != "noise_factor")
