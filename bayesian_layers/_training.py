"""The objective of one training step: mean NLL + KL / N + whatever else was asked for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.replicas import among_replicas
from bayesian_layers._data import rows_in, unpack
from bayesian_layers._inputs.empty import at_least_one_row
from bayesian_layers._sampling import checked_outputs, ensemble_size_of
from bayesian_layers.layers.ledger import Account
from bayesian_layers.likelihoods import Likelihood


@dataclasses.dataclass
class Step:
    """One network's batch in training, as a penalty sees it.

    Attributes:
        extras: the fourth part of the data set's element, if it has one.
        split_batch: whether each member sees only its own block of the rows.
        outputs: the network's, float32 `[rows, members, ...]`; with `split_batch`, `[rows, 1, ...]`.
    """

    network: keras.Layer
    likelihood: Likelihood
    x: Any
    y: tf.Tensor
    weight: tf.Tensor
    extras: Any
    split_batch: bool = False
    outputs: tf.Tensor = None

    def forward(self, x: Any, *, all_members: bool = False) -> tf.Tensor:
        """Training-mode outputs, laid out as `outputs` are; or of every member, even in a split batch."""
        members = ensemble_size_of(self.network) if all_members or not self.split_batch else 1
        if members > 1:
            x = tf.nest.map_structure(lambda value: tf.concat([value] * members, 0), x)
        outputs = checked_outputs(self.network(x, training=True), self.likelihood)
        return tf.stack(tf.split(outputs, members), 1)


Penalty = Callable[[Step], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Options:
    """What `BayesianModel.compile` takes beyond Keras's own arguments."""

    penalties: Sequence[Penalty] = ()
    train_samples: int = 1
    split_batch: bool = False


@dataclasses.dataclass
class Objective:
    """One network's terms on one replica.

    Attributes:
        loss: this replica's share of the mean over the whole batch; the shares add up to it.
        nll, penalty: means over this replica's own `rows`.
    """

    step: Step
    parameters: tf.Tensor
    rows: tf.Tensor
    nll: tf.Tensor
    penalty: tf.Tensor
    loss: tf.Tensor

    def seen(self) -> list[tf.Tensor]:
        """The targets, weights and parameters, without the row that fills an empty replica."""
        values = [self.step.y, self.step.weight, self.parameters]
        return [value[: self.rows] for value in values] if among_replicas() else values


def objective_of(network: keras.Layer, likelihood: Likelihood, batch: Any, options: Options) -> Objective:
    """Runs the network `train_samples` times on a batch."""
    x, y, weight, extras = unpack(batch)
    rows = rows_in(x)
    weight = tf.ones([rows]) if weight is None else tf.reshape(tf.cast(weight, tf.float32), [-1])
    count = total = tf.cast(rows, tf.float32)
    if among_replicas():  # Rows weigh the same however unevenly the batch was split.
        total = tf.distribute.get_replica_context().all_reduce("SUM", count)
        x, y, weight, extras = keras.tree.map_structure(at_least_one_row, (x, y, weight, extras))
    step = Step(network, likelihood, x, y, weight, extras, options.split_batch)
    with Account(rows).active():
        step.outputs = tf.concat([step.forward(x) for _ in range(options.train_samples)], 1)
        penalty = tf.add_n([tf.zeros([]), *(tf.cast(term(step), tf.float32) for term in options.penalties)])
    parameters = likelihood.parameters(step.outputs)
    nll = -tf.reduce_sum(weight * tf.reduce_mean(likelihood.log_prob(parameters, y), 1)) / tf.maximum(
        count, 1
    )
    return Objective(step, parameters, rows, nll, penalty, (nll + penalty) * count / total)


def regularization(losses: Callable[[], Sequence[tf.Tensor]], networks: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The sum of `losses()`, and the KL / N within it before any weight, averaged over `networks`."""
    with Account().active() as account:
        terms = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses()]
    return tf.add_n([tf.zeros([]), *terms]), tf.add_n([tf.zeros([]), *account.terms]) / networks
