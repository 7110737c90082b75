"""Finds, from the data of a network's first `fit`, the units in which the network should work."""

import functools
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._inputs.batch import Batch, pick, slice_rows, unpack
from bayesian_layers._inputs.origins import origin_for, require_float32_is_enough
from bayesian_layers._inputs.reader import Reader
from bayesian_layers._inputs.sources import Data
from bayesian_layers._inputs.typical import MOST_COLUMNS, typical_values
from bayesian_layers._inputs.weights import spread
from bayesian_layers.layers import adapting
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.likelihoods.numeric import Numeric, RealValued
from bayesian_layers.model import network_probes
from bayesian_layers.model.outputs import Outputs, output_mask, row_size

_GLANCE_ENTRIES, _SAMPLE_ENTRIES = 2**16, 2**24
_GLANCE_ROWS, _PROBED_ROWS, _PROBED_ENTRIES = 8, 256, 2**18  # Of the inputs on which the network is tried.
_NEAR = 2.0  # The factor within which a noise soon finds its size.


class DataSample:
    """Some of a data set's rows, as the user gave them. Each method says whether it has learned anything.

    Args:
        is_needed: whether something is to be learned from it. If not, a glance is enough, unless that shows a
            column which float32 may blur.
    """

    def __init__(
        self, data: Data, networks: list[keras.Layer], outputs: Outputs, reader: Reader, *, is_needed: bool
    ) -> None:
        self._networks, self._outputs, self._reader = networks, outputs, reader
        self._probed_rows = _PROBED_ROWS if is_needed else _GLANCE_ROWS
        self._raw = _read(data, _SAMPLE_ENTRIES if is_needed else _GLANCE_ENTRIES)
        if not is_needed and self._has_fine_column():
            self._raw = _read(data, _SAMPLE_ENTRIES)

    def _has_fine_column(self) -> bool:
        targets = [
            np.reshape(y, (-1, np.shape(y)[-1] if np.ndim(y) > 1 else 1))
            for y in tf.nest.flatten(self._raw[0][1])
            if y is not None
        ]
        tables = [*self._input_columns().values(), *(np.ma.masked_invalid(y.astype(float)) for y in targets)]
        return any(origin_for(table.mean(0).filled(0), table.std(0).filled(0)).any() for table in tables)

    def _batches(self) -> list[Batch]:
        return [self._reader.batch((self._reader.signature.tensors(x), y, w)) for x, y, w in self._raw]

    # The inputs.

    def set_input_origins(self, *, is_new: bool) -> bool:
        """Gives one to each column that float32 would blur. Where it cannot, it refuses such a column."""
        signature, found = self._reader.signature, {}
        for place, columns in self._input_columns().items():
            deviation = columns.std(0).filled(0)
            if not (origin := origin_for(columns.mean(0).filled(0), deviation)).any():
                continue
            if is_new and all(map(network_probes.can_take_shifted_inputs, self._networks)):
                keeps_unit = any(map(network_probes.has_given_length_scale, self._networks))
                scale = np.where((origin == 0) | keeps_unit, 1, np.maximum(deviation, 1))
                found[place] = np.stack([origin, scale])
                for network in self._networks:
                    network_probes.move_normalization(network, origin != 0, (deviation / scale) ** 2)
            else:
                fix = (
                    "Subtract an offset first, such as the earliest time, or make the `keras.Input` float64."
                )
                require_float32_is_enough(columns, "inputs", fix)
        signature.origins = signature.origins | found
        return bool(found)

    def _input_columns(self) -> dict[int, np.ma.MaskedArray]:
        """`[rows, columns]` of each table or sequence that becomes float32 with no origin, by its place."""
        signature, found = self._reader.signature, {}
        takes = tf.nest.flatten(signature.tensors(slice_rows(self._raw[0][0], slice(1))))
        for place, parts in enumerate(zip(*(signature.parts(x) for x, _, _ in self._raw), strict=True)):
            shape = takes[place].shape
            widths = {np.shape(part)[-1] if np.ndim(part) == len(shape) > 1 else 1 for part in parts}
            has_columns = len(shape) <= 3 and len(widths) == 1  # A padded last axis has none.
            if has_columns and takes[place].dtype == tf.float32 and place not in signature.origins:
                rows = [np.reshape(part, (-1, *widths)) for part in parts]
                found[place] = np.ma.masked_invalid(np.concatenate(rows, dtype=np.float64))
        return found

    def note_typical_inputs(self) -> None:
        """Of each table of floats. Those of an earlier `fit` stay."""
        signature, tables = self._reader.signature, []
        takes = tf.nest.flatten(signature.tensors(slice_rows(self._raw[0][0], slice(1))))
        for place, parts in enumerate(zip(*(signature.parts(x) for x, _, _ in self._raw), strict=True)):
            shape, is_even = takes[place].shape, len({np.shape(part)[1:] for part in parts}) == 1
            is_table = takes[place].dtype.is_floating and len(shape) == 2 and shape[1] <= MOST_COLUMNS
            tables.append(np.concatenate(parts).reshape(-1, shape[1]) if is_table and is_even else None)
        signature.typical = typical_values(tables) | signature.typical

    def adapt_layers(self) -> None:
        for network in self._networks:
            if adapting.layers_to_adapt(network):
                adapting.adapt_layers(network, adapting.some_rows([one.x for one in self._batches()]))

    # The targets.

    def scale_target(self, name: str, *, is_new: bool, starts_noise: bool) -> bool:
        """Sets a likelihood's scaling, unless the user has fixed it. It refuses what float32 would blur."""
        likelihood, scaling = self._outputs.likelihoods[name], {}
        y, outputs = self._targets_and_outputs(name)
        if not np.isfinite(y).any(0).all():
            return False
        if (
            isinstance(likelihood, Numeric)
            and (wider := likelihood.support.admitting(y)) != likelihood.support
        ):
            likelihood.support = wider
        if is_new and isinstance(likelihood, Numeric) and not self._is_prescribed(likelihood):
            scaling = self._scaling_for(name, likelihood, y, outputs)
            likelihood.set_scaling(scaling)
        elif isinstance(likelihood, RealValued):
            _warn_if_out_of_reach(likelihood, y, outputs)
        _require_unblurred(likelihood, y)
        if starts_noise and isinstance(likelihood, RealValued) and not scaling:
            _start_noise(likelihood, y, outputs)
        return bool(scaling)

    def set_target_origin(self, name: str, *, is_new: bool) -> bool:
        """Gives one to a target that float32 would blur, and leaves its scale. If it cannot, it refuses."""
        if self._raw[0][1] is None or not self._has_fine_column():
            return False
        likelihood, y = self._outputs.likelihoods[name], self._targets_and_outputs(name)[0]
        if is_new and isinstance(likelihood, RealValued) and not likelihood.is_scaled:
            origin = likelihood.scaling(y)["origin"]
            if origin.any():
                likelihood.set_scaling({"origin": origin})
                return True
        _require_unblurred(likelihood, y)
        return False

    def _is_prescribed(self, likelihood: Numeric) -> bool:
        """Whether the user has given a scaling. A noise or a prior of theirs is in the target's own units."""
        layers = [layer for network in self._networks for layer in layers_of(network, VariationalLayer)]
        has_noise = getattr(likelihood, "given_scale", None) is not None
        return likelihood.is_scaled or has_noise or any(layer.has_own_prior for layer in layers)

    def _targets_and_outputs(self, name: str) -> tuple[np.ndarray, tf.Tensor]:
        """The targets `[entries, targets]`, NaN where masked; and the network's outputs for the first."""
        likelihood, shape = self._outputs.likelihoods[name], self._outputs.target_shape(name)
        targets, outputs, left, mask = [], [], self._probed_rows, None
        for (_, raw, _), batch in zip(self._raw, self._batches(), strict=True):
            own = batch.for_output(name)
            y = np.reshape(
                pick(self._outputs.arranged(raw, "y"), name), likelihood.shaped(own.y, shape).shape
            )
            counts = np.isfinite(y) & (spread(own.masked_weight(), y.ndim).numpy() > 0)
            y = np.where(counts, y.astype(np.float64), np.nan)
            if left > 0:
                rows = min(left, max(_PROBED_ENTRIES // row_size(own.x), 2), len(y))
                order = np.random.default_rng(0).permutation(len(y))  # The rows may be sorted.
                x = tf.nest.map_structure(functools.partial(tf.gather, indices=order[:rows]), own.x)
                y = y[order]
                returned = adapting.returned_for(self._networks[0], x)
                returned = self._outputs.by_name(returned)[name]
                values, mask = self._outputs.values(name, returned), output_mask(returned)
                outputs.append(tf.reshape(values, [-1, values.shape[-1]]))
                left = left - rows if rows == len(y) else 0  # The outputs must stay in line with the targets.
                if mask is not None:
                    y = np.where(spread(mask, y.ndim), y[:rows], np.nan)
            elif mask is not None:  # Padding is known only for the rows that the network has seen.
                break
            targets.append(y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1))
        return np.concatenate(targets), tf.concat(outputs, 0)

    def _scaling_for(
        self, name: str, likelihood: Numeric, y: np.ndarray, outputs: tf.Tensor
    ) -> dict[str, Any]:
        """The scaling that the targets call for; none if the network already works in their units."""
        scaling = likelihood.scaling(y)
        if isinstance(likelihood, RealValued) and self._is_bounded(name):  # It cannot go below a mean.
            scaling = {"target_scale": np.maximum(np.nanmax(np.abs(y), 0), 1)}
        scaled = likelihood.from_config(likelihood.get_config() | scaling)
        scaled.build(outputs.shape)
        seen, now = y[: len(outputs)], _predicted(likelihood, outputs)
        error = _mean_square(seen - now)
        beats_mean = _typical_ratio(error, _mean_square(seen - np.nanmean(y, 0))) < 0.9
        # An untrained network may undo a standardisation by itself, or be a little off new targets.
        is_in_range = _typical_ratio(_mean_square(now), _mean_square(seen)) > 1e-3
        would_spoil = _typical_ratio(_mean_square(seen - _predicted(scaled, outputs)), error) > 9
        return {} if beats_mean or (is_in_range and would_spoil) else scaling

    def _is_bounded(self, name: str) -> bool:
        x = self._reader.signature.tensors(slice_rows(self._raw[0][0], slice(2)))
        return network_probes.is_bounded(self._networks[0], x, lambda all_: self._outputs.by_name(all_)[name])


def _read(data: Data, entries: int) -> list[tuple[Any, ...]]:
    return [unpack(element)[:3] for element in data.raw_sample(entries)]


def _predicted(likelihood: Likelihood, outputs: tf.Tensor) -> np.ndarray:
    return np.asarray(likelihood.mean(likelihood.parameters(outputs)), np.float64) + likelihood.origin


def _mean_square(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(np.square(values)).mean(0).filled(np.nan)


def _typical_ratio(above: np.ndarray, below: np.ndarray) -> float:
    """The median over the targets. NaN, for which no comparison holds, if none has a ratio."""
    with np.errstate(all="ignore"):
        ratios = above / below
    return float(np.median(ratios[~np.isnan(ratios)])) if not np.isnan(ratios).all() else np.nan


def _start_noise(likelihood: RealValued, y: np.ndarray, outputs: tf.Tensor) -> None:
    """A noise starts at 1 in the network's units, and a brief training cannot take it far from there."""
    errors = y[: len(outputs)] - _predicted(likelihood, outputs)
    wanted = np.fmin(_mean_square(errors), np.nanvar(y, 0))  # An untrained network soon learns the mean.
    present = np.square(likelihood.target_scale)
    if (is_far := (wanted > _NEAR**2 * present) | ((wanted > 0) & (wanted < present / _NEAR**2))).any():
        likelihood.fit_noise(np.where(is_far, wanted, present))


def _require_unblurred(likelihood: Likelihood, y: np.ndarray) -> None:
    if not (likelihood.has_origin or likelihood.support.discrete):
        fix = "Subtract an offset first, or use a built-in likelihood's `scaled_to(y)` with a new network."
        require_float32_is_enough(y, "targets", fix)


def _warn_if_out_of_reach(likelihood: RealValued, y: np.ndarray, outputs: tf.Tensor) -> None:
    wanted, present = (
        np.sqrt(_mean_square(likelihood.standardised(values - likelihood.origin)))
        for values in (y, _predicted(likelihood, outputs))
    )
    is_far = (wanted > 100 * np.maximum(present, 1)) | (wanted < 1e-3 * np.minimum(present, 1))
    if (far := wanted[is_far & (wanted > 0)]).size:
        warnings.warn(
            f"The targets are about {far[0]:.2g} in the network's units, far from its outputs, so it will "
            "hardly fit them. `fit` does not scale them, since the network was trained before, or the "
            "noise, the scale or a prior was given. With a new network, use "
            "`likelihood.scaled_to(y)`.",
            stacklevel=5,
        )
