"""A network's outputs, each with its likelihood."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.keras_calls import logits_behind
from bayesian_layers._compat.masks import pass_masks_on
from bayesian_layers._compat.private import keras_mask
from bayesian_layers._draws.hoisting import Tensors
from bayesian_layers._draws.noise import Draw, GaussianOutput
from bayesian_layers._draws.sampling import interleave, trial_draw
from bayesian_layers._inputs.batch import pick
from bayesian_layers._inputs.weights import checked_weight, product
from bayesian_layers.likelihoods import Bernoulli, Categorical, Likelihood
from bayesian_layers.likelihoods import base as likelihoods
from bayesian_layers.model import stock
from bayesian_layers.predictive import Parameters

SINGLE = ""  # The name of the output, where there is only one.
DRAWN_ENTRIES = 2**24  # In all the draws of one batch. Summarising them takes several copies.
_TINY, _EPSILON = 1e-37, 2.0**-24  # What float32 can tell from 0, and from 1.


class Drawn(NamedTuple):
    """One output's draws and its Keras mask, and what any stage has measured of the rows, by its class."""

    parameters: Parameters
    mask: tf.Tensor | None
    measured: dict[str, tf.Tensor] | None = None


def checked_output(output: Any, likelihood: Likelihood, returns: str | None = None) -> tf.Tensor:
    """What a network returned, for the likelihood: float32 `[rows, ..., width]`; logits for classes.

    Args:
        returns: an entry of `Outputs.returns`. A final softmax or sigmoid of Keras's own is undone without
            it.
    """
    if not tf.is_tensor(output := _unwrapped(output)):
        raise ValueError(
            f"Expected the network to return one tensor. Received: {output!r}. Give a likelihood for each "
            'output, as in `BayesianModel(network, {"kind": "categorical", "size": "gaussian"})`.'
        )
    if likelihood.takes_logits and (logits := logits_behind(output)) is not None:
        output = logits
    elif returns is not None:
        output = tf.cast(output, tf.float32)
        logs = tf.math.log(tf.maximum(output, _TINY))
        is_odds = returns == stock.PROBABILITIES and not isinstance(likelihood, Categorical)
        output = logs - tf.math.log(tf.maximum(1 - output, _EPSILON)) if is_odds else logs
    output = tf.cast(output, tf.float32)
    return output[:, None] if len(output.shape) == 1 else output


def output_mask(output: Any) -> tf.Tensor | None:
    """The Keras mask of what a network returned, unless it is left over from an axis that is gone."""
    output = _unwrapped(output)
    if (mask := keras_mask(output)) is None or not tf.is_tensor(mask) or len(mask.shape) >= len(output.shape):
        return None
    return tf.cast(mask, tf.bool) if mask.shape.is_compatible_with(output.shape[: len(mask.shape)]) else None


def _unwrapped(output: Any) -> Any:
    return output[0] if isinstance(output, list | tuple) and len(output) == 1 else output


def row_size(tensors: Any) -> int:
    return max(sum(math.prod(part.shape[1:]) for part in tf.nest.flatten(tensors)), 1)


class Outputs:
    """The likelihoods by the name of their output, so that one output and several take the same path.

    Attributes:
        shapes: of the network's outputs, with every size but the last left free. Empty until `build`.
        returns: `stock.PROBABILITIES` or `stock.RATES`, for the outputs at which the network returns those.
    """

    def __init__(self, likelihood: Any, network: keras.Layer) -> None:
        declared = list(getattr(network, "output_names", ()))
        self._is_list, self._order = isinstance(likelihood, list | tuple), declared
        if self._is_list:
            if len(set(declared)) != len(likelihood):
                self._order = [f"output_{number + 1}" for number in range(len(likelihood))]
            likelihood = dict(zip(self._order, likelihood, strict=True))
        elif not isinstance(likelihood, Mapping) or "class_name" in likelihood:
            likelihood = {SINGLE: likelihood}
        self.likelihoods = {name: likelihoods.get(one) for name, one in likelihood.items()}
        if not 0 < len(set(map(id, self.likelihoods.values()))) == len(self.likelihoods):
            raise ValueError(f"Expected a likelihood of its own for each output. Received: {likelihood}")
        self.shapes: dict[str, tf.TensorShape] = {}
        self._outputs_per_input = 0.0
        self.returns: dict[str, str] = {}

    def read_losses(self, losses: Any) -> None:
        """Learns what the network returns from the `stock.compiled_losses` that it was trained with."""
        if isinstance(losses, list):
            losses = dict(zip(self._order, losses, strict=False))
        for name, likelihood in self.likelihoods.items():
            loss = (
                next(iter(losses.values()), None)
                if name == SINGLE and isinstance(losses, dict)
                else pick(losses, name)
            )
            if returns := stock.returned_under(loss, likelihood):
                self.returns[name] = returns

    def values(self, name: str, output: Any) -> tf.Tensor:
        return checked_output(output, self.likelihoods[name], self.returns.get(name))

    def _read_last_activation(self, name: str, output: Any) -> None:
        """Finds a softmax or a sigmoid, and refuses one from which the likelihood would not get the same."""
        likelihood, said = self.likelihoods[name], self.returns.pop(name, None)
        values = checked_output(output, Likelihood()).numpy()
        is_tagged = logits_behind(_unwrapped(output)) is not None
        is_softmax = values.shape[-1] > 1 and (values >= 0).all() and (abs(values.sum(-1) - 1) < 1e-2).all()
        is_exact = is_softmax and (values > 0).all() and (abs(values.sum(-1) - 1) < 1e-6).all()
        if said == stock.RATES:
            self.returns[name] = said
        elif said or is_tagged or (is_exact and isinstance(likelihood, Categorical)):
            found = checked_output(output, likelihood, stock.PROBABILITIES)
            is_plain = type(likelihood) in (Categorical, Bernoulli)
            if is_plain and np.allclose(likelihood.mean(found), values, atol=1e-2, equal_nan=True):
                self.returns[name] = stock.PROBABILITIES
            elif is_tagged or not is_plain:
                raise ValueError(
                    f"The network ends in a softmax or sigmoid that a {type(likelihood).__name__} likelihood "
                    "cannot take. A softmax over the last axis suits 'categorical', and a sigmoid "
                    "'bernoulli'. For any other likelihood, remove that activation."
                )
            else:
                raise ValueError(
                    "The network's compiled loss takes probabilities, but the network does not return them. "
                    "End it in a softmax or sigmoid, or compile it with a loss that has `from_logits=True`."
                )

    def as_given(self, values: Mapping[str, Any]) -> Any:
        """Values by name, in the form of the `likelihood` argument: one value, a dict or a list."""
        if SINGLE in values:
            return values[SINGLE]
        return [values[name] for name in self.likelihoods] if self._is_list else dict(values)

    def arranged(self, values: Any, what: str) -> Any:
        """One value as it is, and several as a dict. Targets and outputs must have every name."""
        names, complete = list(self.likelihoods), what in ("y", "the network's outputs")
        if values is None or (names == [SINGLE] and not (what == "y" and isinstance(values, Mapping))):
            return values
        if hasattr(values, "columns"):
            values = {name: values[name] for name in names if name in values}
        is_rows = what == "sample_weight" and isinstance(values, list) and np.isscalar(values[0])
        if isinstance(values, list | tuple) and len(values) == len(self._order) and not is_rows:
            values = dict(zip(self._order, values, strict=True))
        if what == "sample_weight" and not isinstance(values, Mapping):
            return values
        found = list(values) if isinstance(values, Mapping) else type(values).__name__
        if isinstance(found, str) or set(found) - set(names) or (complete and len(found) < len(names)):
            expected = "one array" if names == [SINGLE] else f"a dict with the keys {names}"
            raise ValueError(f"Expected {what} to be {expected}, as the likelihoods are. Received: {found}")
        return {name: values[name] for name in names if values.get(name) is not None}

    def by_name(self, returned: Any) -> dict[str, Any]:
        """What a network returned, by the name of each output."""
        outputs = self.arranged(returned, "the network's outputs")
        return {SINGLE: _unwrapped(outputs)} if SINGLE in self.likelihoods else outputs

    def build(self, networks: Sequence[keras.Layer], row: Any) -> None:
        """Runs each network on one row. That builds it, and finds what its likelihoods cannot take."""
        found = [self._trial(network, row) for network in networks]
        shapes = [{name: values.shape[1:] for name, values in outputs.items()} for outputs in found]
        if any(other != shapes[0] for other in shapes):
            raise ValueError(f"Expected members with one output shape. Received: {shapes}")
        self.build_likelihoods(found[0])
        self._outputs_per_input = row_size(found[0]) / row_size(row)
        self.shapes = {name: tf.TensorShape([None] * len(s) + [s[-1]]) for name, s in shapes[0].items()}

    def build_likelihoods(self, outputs: Mapping[str, Any]) -> None:
        for name, likelihood in self.likelihoods.items():
            if not likelihood.built and hasattr(outputs[name], "shape"):
                likelihood.build((None, *(outputs[name].shape[1:] or [1])))

    def _trial(self, network: keras.Layer, row: Any) -> dict[str, tf.Tensor]:
        pass_masks_on(network)
        outputs = self.by_name(trial_draw(network, row)[0])
        pass_masks_on(network)  # Also to the layers that were made in building it.
        for name, likelihood in self.likelihoods.items():
            if tf.executing_eagerly() and (likelihood.is_classification or name in self.returns):
                self._read_last_activation(name, outputs[name])
            outputs[name] = self.values(name, outputs[name])
        return outputs

    def rows_at_once(self, x: Any, samples: int) -> int:
        """How many rows like those of `x` to predict together, so that large outputs fit in memory."""
        entries = samples * self._outputs_per_input * row_size(x)
        return max(int(DRAWN_ENTRIES / max(entries, 1)), 1)

    def target_shape(self, name: str) -> tf.TensorShape:
        return self.likelihoods[name].target_shape(self.shapes[name])

    def checked(self, y: Any, weight: Any, class_weight: Any) -> tuple[Any, Any]:
        """Targets and weights as tensors, with the class weights multiplied in. Not for a compiled step."""
        y, weight = self.arranged(y, "y"), self.arranged(weight, "sample_weight")
        class_weight = self.arranged(class_weight or None, "class_weight")
        targets, weights = {}, {}
        for name, likelihood in self.likelihoods.items():
            one, shape = tf.convert_to_tensor(likelihood.less_origin(pick(y, name))), self.target_shape(name)
            targets[name] = tf.cast(one, tf.float32) if one.dtype.is_floating or one.dtype.is_bool else one
            given, factors = pick(weight, name), pick(class_weight, name) if name else class_weight
            if given is not None:
                entries = likelihood.entry_shape(likelihood.targets(targets[name], shape).shape)
                given = checked_weight(given, entries)
            likelihood.check_targets(targets[name], shape, given)
            if weight is None and class_weight is None:
                continue
            weights[name] = product(
                tf.ones(tf.shape(one)[:1]) if given is None else given,
                likelihood.class_weights(targets[name], shape, factors) if factors else None,
            )
        return targets.get(SINGLE, targets), weights.get(SINGLE, weights or None)

    def less_origins(self, y: Any) -> Any:
        found = {}
        for name, likelihood in self.likelihoods.items():
            own = tf.convert_to_tensor(pick(y, name))
            found[name] = own if own.dtype == tf.float32 else likelihood.less_origin(own)
        return found.get(SINGLE, found)

    def mask(self, y: Any) -> Any:
        masks = {n: one.observed(pick(y, n), self.target_shape(n)) for n, one in self.likelihoods.items()}
        return masks.get(SINGLE, masks)

    def read_draw(self, returned: Any, draw: Draw) -> Tensors:
        """What `assemble` needs of one draw."""
        found = {}
        for name, output in self.by_name(returned).items():
            likelihood, gaussian = self.likelihoods[name], self.gaussian_of(name, output, draw)
            found[f"{name}/draws"] = self.values(name, output)
            if likelihood.has_closed_form and gaussian and gaussian.moments:
                found[f"{name}/mean"], found[f"{name}/variance"] = gaussian.moments
            if (mask := output_mask(output)) is not None:
                found[f"{name}/mask"] = mask
        return found

    def gaussian_of(self, name: str, output: Any, draw: Draw) -> GaussianOutput | None:
        """The record of the GP layer that gave an output, or the logits behind it."""
        logits = logits_behind(output) if self.likelihoods[name].takes_logits else None
        return draw.gaussian_of(output if logits is None else logits)

    def assemble(self, networks: list[Tensors]) -> dict[str, Drawn]:
        """Each likelihood's parameters, from what `read_draw` took of each network's draws."""
        drawn = {}
        for name, likelihood in self.likelihoods.items():
            draws, mask = [one[f"{name}/draws"] for one in networks], networks[0].get(f"{name}/mask")
            parameters = Parameters(likelihood.parameters(interleave(draws)))
            if any(f"{name}/mean" in one for one in networks):
                pairs = [
                    (one.get(f"{name}/mean", own), one.get(f"{name}/variance", 0.0))
                    for one, own in zip(networks, draws, strict=True)
                ]
                mean = interleave([m + tf.zeros_like(v) for m, v in pairs])
                variance = interleave([v + tf.zeros_like(m) for m, v in pairs])
                closed = likelihood.parameters(mean, variance), likelihood.parameters(mean), variance
                parameters = Parameters(parameters.draws, *closed)
            drawn[name] = Drawn(parameters, None if mask is None else mask[:, 0])
        return drawn


def output_key(name: str, key: str) -> str:
    """The flat name of one output's quantity, in `predict`, the export and the logs."""
    return f"{name}_{key}" if name else key
