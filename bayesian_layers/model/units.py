"""Lets a network work near 1 whatever the data's units, which a first `fit` learns."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._inputs.batch import Batch, pick, slice_rows, unpack
from bayesian_layers._inputs.origins import origin_for, require_float32_is_enough
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.sources import Data, Element
from bayesian_layers._inputs.weights import spread
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.likelihoods.numeric import Numeric, RealValued
from bayesian_layers.model import network_probes, stock
from bayesian_layers.model.outputs import Outputs, output_mask

_PROBED_ENTRIES = 2**18  # Of the inputs on which the network is tried.
_ADAPTING_ROWS = 4096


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
    """One model's scaling of its targets, and the origins of its inputs.

    What was learned of them belongs with the weights, so `as_arrays` goes wherever those do.

    Attributes:
        are_open: whether the model has yet to be fitted, so that they may still be learned.
    """

    def __init__(self, network: keras.Layer, outputs: Outputs, reader: Reader) -> None:
        self._networks, self._outputs, self._reader = networks_of(network), outputs, reader
        self._numeric = {name: one for name, one in outputs.likelihoods.items() if isinstance(one, Numeric)}
        self.are_open, self._are_learned = True, False
        self._inherit()

    # Learning them.

    def learn(self, data: Data, *, may_scale: bool = True) -> None:
        """Sets them from a first `fit`'s data, and refuses data that float32 would still blur."""
        self.drop_if_retrained()
        is_new = self.are_open and not any(map(stock.is_trained, self._networks))
        sample = [unpack(element)[:3] for element in data.raw_sample()] if self._may_matter(is_new) else []
        if sample:
            self._learn_inputs(sample, is_new)
            batches = [self._reader.batch((self._reader.signature.checked(x), y, w)) for x, y, w in sample]
            if is_new:
                self._adapt_layers(batches)
            for name, likelihood in self._outputs.likelihoods.items():
                if not likelihood.is_classification:
                    self._learn_target(name, sample, batches, is_new and may_scale)
        for likelihood in self._numeric.values():  # Training moves the noise, so its correction is void.
            likelihood.set_scaling({"noise_factor": 1.0})
        self.are_open = False
        self._remember()

    def require_unblurred(self, data: Data) -> None:
        """For a pass that trains nothing, and so can set no origin."""
        if self._may_matter(False):
            sample = [unpack(element)[:3] for element in data.raw_sample()]
            self._learn_inputs(sample, False)
            for name, likelihood in self._outputs.likelihoods.items() if sample[0][1] is not None else ():
                y = np.reshape(pick(self._outputs.arranged(sample[0][1], "y"), name), (-1, 1))
                _require_unblurred_targets(likelihood, y)

    def _may_matter(self, is_new: bool) -> bool:
        """Pixels that go to a classifier need no look."""
        specs = tf.nest.flatten(self._reader.signature.spec or tf.TensorSpec([None, None]))
        has_columns = any(spec.dtype == tf.float32 and len(spec.shape) <= 3 for spec in specs)
        is_regression = not all(one.is_classification for one in self._outputs.likelihoods.values())
        adapts = is_new and any(map(network_probes.layers_to_adapt, self._networks))
        return has_columns or is_regression or adapts

    def _learn_inputs(self, sample: list[Element], is_new: bool) -> None:
        signature = self._reader.signature
        takes = tf.nest.flatten(signature.tensors(slice_rows(sample[0][0], slice(1))))
        for place, parts in enumerate(zip(*(signature.parts(x) for x, _, _ in sample), strict=True)):
            if takes[place].dtype != tf.float32 or len(takes[place].shape) > 3 or place in signature.origins:
                continue
            if (
                len(takes[place].shape) > 1
                and len({np.shape(part)[-1] for part in parts if np.ndim(part) > 1}) > 1
            ):
                continue  # Its last axis is a padded length, not columns.
            width = takes[place].shape[-1] if len(takes[place].shape) > 1 else 1
            columns = np.ma.masked_invalid(
                np.concatenate([np.reshape(p, (-1, width)) for p in parts], dtype=float)
            )
            deviation = columns.std(0).filled(0)
            origin = origin_for(columns.mean(0).filled(0), deviation)
            if not origin.any():
                continue
            if is_new and all(map(network_probes.can_take_shifted_inputs, self._networks)):
                scale = np.where(origin != 0, np.maximum(deviation, 1), 1)
                signature.origins, self._are_learned = (
                    signature.origins | {place: np.stack([origin, scale])},
                    True,
                )
                for network in self._networks:
                    network_probes.move_normalization(network, origin != 0, (deviation / scale) ** 2)
            else:
                fix = (
                    "Subtract an offset first, such as the earliest time, or make the `keras.Input` float64."
                )
                require_float32_is_enough(columns, "inputs", fix)

    def _adapt_layers(self, batches: list[Batch]) -> None:
        for network in self._networks:
            if network_probes.layers_to_adapt(network):
                network_probes.adapt_layers(network, _some_inputs(batches, _ADAPTING_ROWS))

    def _learn_target(self, name: str, sample: list[Element], batches: list[Batch], may_scale: bool) -> None:
        likelihood = self._outputs.likelihoods[name]
        is_open = (
            may_scale and name in self._numeric and not likelihood.is_scaled and not self._is_prescribed(name)
        )
        y, predicted = self._targets_and_outputs(name, sample, batches)
        if not np.isfinite(y).any(0).all():
            return
        if is_open:
            scaling = self._scaling_for(name, y, predicted, batches[0].x)
            likelihood.set_scaling(scaling)
            self._are_learned |= bool(scaling)
        _require_unblurred_targets(likelihood, y)
        if isinstance(likelihood, RealValued) and not is_open:
            _warn_if_out_of_reach(likelihood, y, predicted)

    def _is_prescribed(self, name: str) -> bool:
        """Whether the user has given a noise or a prior, which are meant in the target's own units."""
        layers = [layer for network in self._networks for layer in layers_of(network, VariationalLayer)]
        has_prior = any(layer.has_own_prior for layer in layers)
        return has_prior or getattr(self._numeric[name], "given_scale", None) is not None

    def _targets_and_outputs(
        self, name: str, sample: list[Element], batches: list[Batch]
    ) -> tuple[np.ndarray, tf.Tensor]:
        """The raw targets `[entries, targets]`, NaN where masked; and the outputs for the first of them."""
        likelihood, shape = self._outputs.likelihoods[name], self._outputs.target_shape(name)
        targets, outputs, left, has_mask = [], [], _PROBED_ENTRIES, False
        for (_, raw, _), batch in zip(sample, batches, strict=True):
            own = batch.for_output(name)
            y = np.reshape(
                pick(self._outputs.arranged(raw, "y"), name), likelihood.shaped(own.y, shape).shape
            )
            weight = np.broadcast_to(spread(own.masked_weight(), y.ndim), y.shape)
            y = np.where((weight > 0) & np.isfinite(y), y.astype(np.float64), np.nan)
            if left > 0:
                size = sum(part.shape[1:].num_elements() for part in tf.nest.flatten(own.x))
                rows = min(max(left // size, 2), len(y))
                returned = network_probes.returned_for(self._networks[0], slice_rows(own.x, slice(rows)))
                returned = self._outputs.by_name(returned)[name]
                values, mask = self._outputs.values(name, returned)[:rows], output_mask(returned)
                outputs.append(tf.reshape(values, [-1, values.shape[-1]]))
                left, has_mask = left - max(rows * size, _PROBED_ENTRIES // 16), mask is not None
                if has_mask:  # Padding is known only for the rows that the network has seen.
                    y = np.where(spread(mask[:rows], y.ndim), y[:rows], np.nan)
            elif has_mask:
                break
            targets.append(y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1))
        return np.concatenate(targets), tf.concat(outputs, 0)

    def _scaling_for(self, name: str, y: np.ndarray, outputs: tf.Tensor, x: Any) -> dict[str, Any]:
        """The scaling that the targets call for; none if the network already works in their units."""
        likelihood = self._numeric[name]
        scaling = likelihood.scaling(y)
        if isinstance(likelihood, RealValued) and network_probes.is_bounded(
            self._networks[0], x, lambda returned: self._outputs.by_name(returned)[name]
        ):  # Such as by a sigmoid or a ReLU, which cannot go below a mean.
            scaling = {"target_scale": np.maximum(np.nanmax(np.abs(y), 0), 1)}
        seen, scaled = y[: len(outputs)], likelihood.from_config(likelihood.get_config() | scaling)
        scaled.build(outputs.shape)
        now, then = (
            np.asarray(one.mean(one.parameters(outputs))) + one.origin for one in (likelihood, scaled)
        )
        error = _mean_square(seen - now)
        with np.errstate(all="ignore"):
            beats_mean = _typical(error / _mean_square(seen - np.nanmean(y, 0))) < 0.9
            is_in_range = _typical(_mean_square(now) / _mean_square(seen)) > 1e-3
            would_spoil = _typical(_mean_square(seen - then) / error) > 9
        return {} if beats_mean or (is_in_range and would_spoil) else scaling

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
            for likelihood in self._numeric.values():
                likelihood.set_scaling(likelihood.no_scaling)
                likelihood.is_scaled = False
            self._reader.signature.origins, self.are_open, self._are_learned = {}, True, False
            for network in self._networks:
                _BY_NETWORK.pop(network, None)

    def drop_if_retrained(self) -> None:
        """The network's own `fit` trains it on the raw data, after which it needs no scaling."""
        if self._are_learned and any(n in _BY_NETWORK and _units_of(n) is None for n in self._networks):
            scales = {name: one.target_scale for name, one in self._numeric.items() if one.weights}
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


def _require_unblurred_targets(likelihood: Likelihood, y: np.ndarray) -> None:
    if not (likelihood.has_origin or likelihood.is_classification or likelihood.support.discrete):
        fix = "Subtract an offset first, or use a built-in likelihood's `scaled_to(y)` with a new network."
        require_float32_is_enough(y, "targets", fix)


def _agree(one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> bool:
    close = 1e-4 * one["target_scale"]
    return all((abs(one[key] - other[key]) <= close).all() for key in one if key != "noise_factor")


def _some_inputs(batches: list[Batch], rows: int) -> Any:
    """About `rows` of the inputs, from all over; only the first batch's if the batches differ in shape."""
    try:
        x = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *(batch.x for batch in batches))
    except tf.errors.InvalidArgumentError:
        x = batches[0].x
    first = tf.nest.flatten(x)[0]
    rows = min(rows, max(16 * _PROBED_ENTRIES // first.shape[1:].num_elements(), 32))
    return slice_rows(x, slice(None, None, -(-len(first) // rows)))


def _mean_square(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(np.square(values, dtype=np.float64)).mean(0).filled(np.nan)


def _typical(ratios: np.ndarray) -> float:
    """The median over the targets; NaN if none has a ratio."""
    return float(np.median(ratios[np.isfinite(ratios)])) if np.isfinite(ratios).any() else np.nan


def _warn_if_out_of_reach(likelihood: RealValued, y: np.ndarray, outputs: tf.Tensor) -> None:
    """For a scaling that the user's own settings have fixed."""
    wanted = np.sqrt(_mean_square(likelihood.standardised(y - likelihood.origin)))
    present = np.sqrt(
        _mean_square(likelihood.standardised(np.asarray(likelihood.mean(likelihood.parameters(outputs)))))
    )
    if (
        far := wanted[
            (wanted > 100 * np.maximum(present, 1))
            | ((wanted < 1e-3 * np.minimum(present, 1)) & (wanted > 0))
        ]
    ).size:
        warnings.warn(
            f"The targets are about {far[0]:.2g} in the network's units, far from its outputs, so it will "
            "hardly fit them. They are not scaled, since the noise, the scale or a prior was given, or the "
            "network was trained before. For a new network, use `likelihood.scaled_to(y)`.",
            stacklevel=5,
        )
