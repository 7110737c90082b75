"""The one objective, of training and of validation: mean NLL + KL / N + the network's other losses."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesian_layers._compat.private import added_losses, layers_of
from bayesian_layers._compat.replicas import among_replicas
from bayesian_layers._config import Configurable, register
from bayesian_layers._draws.context import CallContext
from bayesian_layers._draws.sampling import ensemble_size_of
from bayesian_layers._draws.stock_layers import as_in_model
from bayesian_layers._inputs.batch import Batch, join, pick, slice_rows
from bayesian_layers._inputs.empty import at_least_one_row
from bayesian_layers._inputs.weights import row_weight
from bayesian_layers.layers.base import KLRegularizer, Layer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.model.losses import KerasLoss
from bayesian_layers.model.outputs import SINGLE, Drawn, Outputs, output_key, output_mask
from bayesian_layers.predictive import Parameters, Predictive


@dataclasses.dataclass
class Step:
    """One network's batch in training, as a penalty on one of its outputs sees it.

    Attributes:
        weight: one for each row.
        extras: the fourth part of the data set's element, if it has one.
        split_batch: whether each member sees only its own block of the rows.
        outputs: the network's, float32 `[rows, members, ...]`; with `split_batch`, `[rows, 1, ...]`.
        select: takes this output, as the likelihood takes it, from all that the network returns.
    """

    network: keras.Layer
    likelihood: Likelihood
    x: Any
    y: tf.Tensor
    weight: tf.Tensor
    extras: Any
    split_batch: bool = False
    outputs: tf.Tensor = None
    select: Callable[[Any], Any] = lambda returned: returned

    def forward(self, x: Any, *, all_members: bool = False) -> tf.Tensor:
        """Training-mode outputs, laid out as `outputs` are; or of every member, even in a split batch."""
        returned, members = _run_members(self.network, x, self.split_batch and not all_members)
        return _by_member(self.select(returned), members)


Penalty = Callable[[Step], tf.Tensor]


class TrainingPass(CallContext):
    """Tells a layer that a `BayesianModel` is training it, and so will run its `default_penalty`."""


@register
@dataclasses.dataclass(eq=False)
class UnsavedPenalty(Configurable):
    """Stands in a file for a penalty that has no `get_config`, so that training cannot go on without it."""

    name: str

    def __call__(self, step: Step) -> tf.Tensor:
        raise ValueError(
            f"This model was compiled with the penalty `{self.name}`, which has no `get_config` and so was "
            "not saved. Call `model.compile(..., penalties=[...])` again before you train it."
        )


def _savable(penalty: Penalty) -> Penalty:
    name = getattr(penalty, "__name__", type(penalty).__name__)
    return penalty if hasattr(penalty, "get_config") else UnsavedPenalty(name)


@dataclasses.dataclass(frozen=True)
class CompileOptions:
    """What `BayesianModel.compile` takes beyond Keras's own arguments."""

    penalties: Sequence[Penalty] | Mapping[str, Sequence[Penalty]] = ()
    train_samples: int = 1
    split_batch: bool = False
    loss: Any = None

    def get_config(self) -> dict[str, Any]:
        def saved(penalties: Sequence[Penalty]) -> Any:
            return keras.saving.serialize_keras_object(list(map(_savable, penalties)))

        config = vars(self) | {"loss": keras.saving.serialize_keras_object(self.loss)}
        if isinstance(self.penalties, Mapping):
            return config | {"penalties": {name: saved(own) for name, own in self.penalties.items()}}
        return config | {"penalties": saved(self.penalties)}


class Scored(NamedTuple):
    """A batch, what the model made of it, and the loss and its parts by their names in the logs."""

    batch: Batch
    predictives: dict[str, Predictive]
    logs: dict[str, tf.Tensor]


class Objective:
    """Training and validation share every term but two.

    The training NLL is the mean of the draws' NLLs, as the ELBO has it, and validation's is that of their
    average, which is what the model predicts with. Penalties need a training step, so validation has none.

    Attributes:
        losses: the compiled Keras losses that take the place of an output's NLL, by the output's name.
    """

    def __init__(
        self, network: keras.Layer, outputs: Outputs, options: CompileOptions, loss_weights: Any
    ) -> None:
        self.options, self._network, self._outputs = options, network, outputs
        weights = outputs.arranged(loss_weights, "loss_weights")
        if SINGLE in outputs.likelihoods and weights is not None:
            weights = dict(zip([SINGLE], tf.nest.flatten(weights), strict=True))
        self.weights = {name: float((weights or {}).get(name, 1.0)) for name in outputs.likelihoods}
        if not all(0 <= weight < float("inf") for weight in self.weights.values()):
            raise ValueError(f"Expected finite `loss_weights` of zero or more. Received: {loss_weights!r}")
        if SINGLE not in outputs.likelihoods and options.penalties:
            is_named = isinstance(options.penalties, Mapping)
            outputs.arranged(options.penalties if is_named else "a list", "penalties")
        self.losses = _in_place_of_nll(options.loss, outputs)

    def training(self, batches: Sequence[Batch]) -> tuple[tf.Tensor, list[Scored]]:
        """This replica's share of the loss, and what to log. Each network has its own batch."""
        pairs = zip(networks_of(self._network), batches, strict=True)
        seen, logs = zip(*(self._train_network(network, batch) for network, batch in pairs), strict=True)
        shared = self._regularization(batches[0].rows)
        replica, rows = tf.distribute.get_replica_context(), [tf.cast(b.rows, tf.float32) for b in batches]
        # Rows weigh the same however unevenly a batch was split among the replicas.
        shares = [n / replica.all_reduce("SUM", n) if among_replicas() else 1.0 for n in rows]
        loss = _mean([one["loss"] * share for one, share in zip(logs, shares, strict=True)])
        loss += shared["loss"] / replica.num_replicas_in_sync
        if all(part.shape[1:].is_fully_defined() for part in tf.nest.flatten(seen) if part is not None):
            seen, logs = (
                (join(list(seen)),),
                ({name: _mean([one[name] for one in logs]) for name in logs[0]},),
            )
        return loss, [
            Scored(batch._replace(x=batches[0].x), self._predictives(drawn), _added_up(own, shared))
            for (batch, drawn), own in zip(seen, logs, strict=True)
        ]

    def validation(self, batch: Batch, predictives: dict[str, Predictive], added: tf.Tensor) -> Scored:
        """`added` is, for each row, the loss that the layers added in the draws."""
        logs = self._fit_to_data(batch, predictives, batch.rows, training=False)
        logs["loss"] += _per_row(added, batch.rows)
        return Scored(batch, predictives, _added_up(logs, self._regularization()))

    def training_draws(self, x: Any) -> tuple[dict[str, Drawn], tf.Tensor]:
        """The outputs of every member in training mode, and the loss that the layers added."""
        passes = [self._forward(network, x) for network in networks_of(self._network)]
        drawn = {
            name: Drawn(
                Parameters(likelihood.parameters(tf.concat([p[0][name] for p in passes], 1))),
                passes[0][1][name],
            )
            for name, likelihood in self._outputs.likelihoods.items()
        }
        return drawn, _mean([added for *_, added in passes])

    def loss_of(self, batch: Batch, drawn: dict[str, Drawn], added: tf.Tensor) -> Scored:
        """The loss and its parts for what `training_draws` gave."""
        if any(self._penalties(self._network, name) for name in self._outputs.likelihoods):
            raise ValueError(
                "Expected no `penalties` beside a step that calls `compute_loss`, which cannot run them. Add "
                "those terms in your step, or call `super().train_step(data)`."
            )
        logs = self._fit_to_data(batch, predictives := self._predictives(drawn), batch.rows, training=True)
        logs["loss"] += added
        return Scored(batch, predictives, _added_up(logs, self._regularization(batch.rows)))

    def _forward(
        self, network: keras.Layer, x: Any
    ) -> tuple[dict[str, tf.Tensor], dict[str, Any], tf.Tensor]:
        """Each output `[rows, members and passes, ...]`, its mask, and the loss that the layers added."""
        passes, added = [], []
        for _ in range(self.options.train_samples):
            returned, members = _run_members(network, x, self.options.split_batch)
            passes.append(self._outputs.by_name(returned))
            added.append(added_loss(network))  # Now, before a penalty's call of the network replaces it.
        outputs, masks = {}, {}
        for name in self._outputs.likelihoods:
            outputs[name] = tf.concat(
                [_by_member(self._outputs.values(name, p[name]), members) for p in passes], 1
            )
            mask = output_mask(passes[0][name])
            masks[name] = None if mask is None else _by_member(mask, members)[:, 0]
        return outputs, masks, _mean(added)

    def _predictives(self, drawn: dict[str, Drawn]) -> dict[str, Predictive]:
        likelihoods = self._outputs.likelihoods
        return {name: Predictive(likelihoods[name], p, mask=mask) for name, (p, mask, _) in drawn.items()}

    def _train_network(self, network: keras.Layer, batch: Batch) -> tuple[Any, dict[str, tf.Tensor]]:
        options, rows = self.options, batch.rows
        if among_replicas():
            batch = tf.nest.map_structure(at_least_one_row, batch)
        values, masks, added = self._forward(network, batch.x)
        drawn, penalties = {}, []
        for name, likelihood in self._outputs.likelihoods.items():
            outputs, mask, own = values[name], masks[name], batch.for_output(name)
            drawn[name] = Drawn(Parameters(likelihood.parameters(outputs)), mask)
            for penalty in self._penalties(network, name):
                parts = (own.x, own.y, row_weight(own.masked_weight(mask)), own.extras, options.split_batch)
                step = Step(network, likelihood, *parts, outputs, functools.partial(self._select, name))
                penalties.append(penalty(step))
        logs = self._fit_to_data(batch, self._predictives(drawn), rows, training=True)
        logs["loss"] += added + _total(penalties)
        seen = (batch._replace(x=None, extras=None), drawn)
        return slice_rows(seen, slice(rows)) if among_replicas() else seen, logs

    def _penalties(self, network: keras.Layer, name: str) -> list[Penalty]:
        """The compiled ones, and any that a layer cannot train without."""
        given, likelihood = list(pick(self.options.penalties, name) or ()), self._outputs.likelihoods[name]
        needed = (layer.default_penalty(likelihood) for layer in layers_of(network, Layer))
        return given + [one for one in needed if one and not any(isinstance(g, type(one)) for g in given)]

    def _select(self, name: str, returned: Any) -> Any:
        return self._outputs.values(name, self._outputs.by_name(returned)[name])

    def _fit_to_data(
        self, batch: Batch, predictives: dict[str, Predictive], rows: tf.Tensor, *, training: bool
    ) -> dict[str, tf.Tensor]:
        """The likelihoods' part of the loss, and the NLL of each output and of all."""
        losses, nlls = [], {}
        for name, predictive in predictives.items():
            own, likelihood, parameters = batch.for_output(name), predictive.likelihood, predictive.parameters
            targets = own.y, own.masked_weight(predictive.mask)
            if training or not likelihood.trains_on_density:
                loss = nll = -tf.reduce_mean(likelihood.log_prob(parameters.draws, *targets), 1)
            if not training:
                nll = -likelihood.mixture_log_prob(parameters.components, *targets)
                loss = nll if likelihood.trains_on_density else loss
            if name in self.losses:
                logits = name not in self._outputs.returns
                loss = self.losses[name].of_rows(likelihood, parameters.draws, *targets, logits=logits)
            losses.append(self.weights[name] * _per_row(loss, rows))
            nlls[output_key(name, "nll")] = _per_row(nll, rows)
        return {**nlls, "nll": _total(list(nlls.values())), "loss": _total(losses)}

    def _regularization(self, trained_rows: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        """The weights' part of the loss, and the KL / N within it. The networks' parts are averaged."""
        networks, kls, terms = networks_of(self._network), [], []
        for variable in {
            id(v): v for n in networks if not _owns_losses(n) for v in n.trainable_weights
        }.values():
            regularizer = variable.regularizer
            if isinstance(regularizer, KLRegularizer):
                if trained_rows is not None:
                    regularizer.layer.row_counter.end_step(trained_rows)
                (kl, weighted), regularizer = regularizer.layer.scaled_kl(), regularizer.other
                kls.append(kl)
                terms.append(weighted)
            if regularizer:
                terms.append(regularizer(variable))
        own = [loss for likelihood in self._outputs.likelihoods.values() for loss in likelihood.losses]
        return {"loss": _total(terms) / len(networks) + _total(own), "kl": _total(kls) / len(networks)}


def _in_place_of_nll(loss: Any, outputs: Outputs) -> dict[str, KerasLoss]:
    """The losses that are not the likelihoods' own."""
    if isinstance(loss, list | tuple) and len(loss) == 1:
        (loss,) = loss
    if isinstance(loss, Mapping | list | tuple):
        if SINGLE in outputs.likelihoods:
            raise ValueError(f"Expected one `loss` for the network's one output. Received: {loss!r}")
        loss = outputs.arranged(loss, "loss")
    found = {}
    for name, likelihood in outputs.likelihoods.items():
        if pick(loss, name) is None:
            continue
        own = KerasLoss(pick(loss, name))
        if not own.is_own(likelihood):
            own.require_suits(likelihood)
            found[name] = own
        if own.ignore_class is not None:
            likelihood.ignore_class = own.ignore_class
    return found


def added_loss(network: keras.Layer) -> tf.Tensor:
    """What `add_loss` and activity regularizers gave in the network's latest call."""
    return _total(network.losses if _owns_losses(network) else added_losses(network))


def _owns_losses(network: keras.Layer) -> bool:
    """Whether a subclass has overridden `losses`, which then stands for the regularizers and the KL too."""
    return type(network).losses is not keras.Layer.losses


def _run_members(network: keras.Layer, x: Any, split_batch: bool) -> tuple[Any, int]:
    """Calls the network in training mode, on a copy of the rows for each member unless they share them."""
    members = 1 if split_batch else ensemble_size_of(network)
    if members > 1:
        x = tf.nest.map_structure(lambda value: tf.concat([value] * members, 0), x)
    with as_in_model(network), TrainingPass().active():
        return network(x, training=True), members


def _by_member(values: tf.Tensor, members: int) -> tf.Tensor:
    """`[members · rows, ...]` → `[rows, members, ...]`. XLA can reshape a dynamic axis, but not split it."""
    if members == 1:
        return values[:, None]
    _, *rest = keras.ops.shape(values)  # It takes -1 for the rows, and not a quotient of the dynamic size.
    return tf.transpose(tf.reshape(values, [members, -1, *rest]), [1, 0, *range(2, len(rest) + 2)])


def _total(terms: Sequence[Any]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.cast(term, tf.float32)) for term in terms or [0.0]])


def _mean(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.add_n(terms) / len(terms) if len(terms) > 1 else terms[0]


def _per_row(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values) / tf.maximum(tf.cast(rows, tf.float32), 1)


def _added_up(own: dict[str, tf.Tensor], shared: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {**own, **shared, "loss": own["loss"] + shared["loss"]}
