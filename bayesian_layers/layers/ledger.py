"""Scales a layer's KL by 1 / N, and finds N where nobody has said it."""

import dataclasses
import threading
import warnings
import weakref
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import running_method
from bayesian_layers._draws.context import Ambient

_METHODS = ("fit", "evaluate", "train_on_batch", "test_on_batch", "train_step", "test_step")


@dataclasses.dataclass
class Account(Ambient):
    """What `BayesianModel` and the ledgers tell each other during one step.

    Attributes:
        rows: the distinct rows in the batch; layers see them repeated for each member.
        terms: KL / N of each layer, before any weight, as the losses are read.
    """

    rows: tf.Tensor | None = None
    terms: list[tf.Tensor] = dataclasses.field(default_factory=list)


_UNWARNED: "weakref.WeakSet[Ledger]" = weakref.WeakSet()


@dataclasses.dataclass
class _Scaling:
    """Variables that must outlive `reset_state`, kept where Keras's metric tracking does not look."""

    num_examples: keras.Variable
    annealing: keras.Variable


class Ledger(keras.metrics.Metric):
    """One layer's count of training rows.

    It is a metric, with nothing to report, because that is the one thing of a layer's that `fit` calls at
    the start (`reset_state`) and at the end (`result`) of each epoch. Arrays give N by their length. Other
    data is counted, once a step however often the layer is called, and the rows seen so far stand in for N
    until the first epoch ends.
    """

    def __init__(self, num_examples: keras.Variable) -> None:
        super().__init__(name="kl_ledger", dtype="float32")
        self.scaling = _Scaling(num_examples, keras.Variable(1.0, dtype="float32", trainable=False))
        self.fixed = False  # N was given by the user.
        self.batch_rows = self.add_variable((), "zeros", dtype="int64")
        self.rows = self.add_variable((), "zeros", dtype="int64")
        # KL / N as it is and as it entered the loss, summed over this epoch's rows.
        self.sums = self.add_variable((2,), "zeros", dtype="float32")
        self._in_fit = self._warned = False
        self._open_steps: set[int] = set()  # By thread, as replicas are traced in turns.
        self._passes_per_epoch: float | None = 1.0

    def update_state(self, rows: tf.Tensor) -> None:
        """Notes a call in training."""
        account = Account.current()
        self.batch_rows.assign(tf.cast(rows if account is None else account.rows, tf.int64))
        self._open_steps.add(threading.get_ident())
        if not self._warned:
            _UNWARNED.add(self)

    def scale(self, kl: tf.Tensor, weight: float) -> tf.Tensor:
        """The layer's term in the loss: weight · annealing · KL / N."""
        closes_step = threading.get_ident() in self._open_steps
        self._open_steps.discard(threading.get_ident())
        if closes_step:
            self._warn_if_uncountable()
            self.rows.assign_add(self.batch_rows)
        replica = tf.distribute.get_replica_context()
        seen = tf.cast(self.rows, tf.float32) * (replica.num_replicas_in_sync if replica else 1)
        known = tf.convert_to_tensor(self.scaling.num_examples)
        term = kl / tf.where(known > 0, known, tf.maximum(seen, 1.0))
        weighted = term * (weight * tf.convert_to_tensor(self.scaling.annealing))
        if account := Account.current():
            account.terms.append(term)
        elif closes_step:
            self.sums.assign_add(tf.stack([term, weighted]) * tf.cast(self.batch_rows, tf.float32))
        return weighted

    def learn(self, num_examples: float) -> None:
        """Takes N from the data, unless the user has given it."""
        if not self.fixed and num_examples > 0:
            self.scaling.num_examples.assign(float(num_examples))

    def reset_state(self) -> None:
        method, arguments = running_method(_METHODS)
        self._in_fit = method == "fit"
        if not self._in_fit:
            return
        super().reset_state()
        data, steps = arguments.get("x"), arguments.get("steps_per_epoch")
        self._passes_per_epoch = 1.0
        if isinstance(data, tf.data.Dataset):
            if steps and (batches := int(data.cardinality())) > steps:
                self._passes_per_epoch = steps / batches
        elif shape := getattr(tf.nest.flatten(data)[0], "shape", None):
            self.learn(shape[0])
            self._passes_per_epoch = None

    def result(self) -> dict[str, Any]:
        if self._passes_per_epoch and tf.executing_eagerly() and running_method(_METHODS)[0] == "fit":
            self.learn(round(int(self.rows.numpy()) / self._passes_per_epoch))
        return {}

    def _warn_if_uncountable(self) -> None:
        if self._warned or self._in_fit or running_method(("fit", "train_on_batch"))[0] == "fit":
            return
        with tf.init_scope():
            if self.scaling.num_examples.numpy() > 0:
                return
        for ledger in list(_UNWARNED):  # The whole forward pass has run: one warning serves the network.
            ledger._warned = ledger._warned or bool(ledger._open_steps) or ledger is self
        _UNWARNED.clear()
        warnings.warn(
            "The KL is divided by the number of training examples, which cannot be counted outside `fit`; "
            "the rows seen so far stand in for it. Call `bl.set_num_examples(model, n)`, or pass "
            "`num_examples=` to the layers.",
            stacklevel=2,
        )
