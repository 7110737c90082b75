"""Trains `auto`'s candidates side by side, and keeps those that do best on the rows that they held out."""

import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers import likelihoods
from bayesian_layers._draws.members import FixedBlocks
from bayesian_layers.data import ArrayRows
from bayesian_layers.likelihoods.positive import LogLinked
from bayesian_layers.metrics.crps import mean_absolute
from bayesian_layers.training.class_shares import has_plain_logits, shifts_for_shares
from bayesian_layers.training.coded_table import CodedTable
from bayesian_layers.training.folds import Folds, FoldValidator, less_origin
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods._auto_network import CALIBRATION_ROWS, Candidate, Size, members_network
from bayesian_layers.training.out_of_fold import OutOfFold

_SUMMED_ROWS, _SUMMED_AT_ONCE = 200_000, 20_000


class _TrainedOnCRPS(likelihoods.Heteroscedastic):
    """Under the NLL a network neglects the rows that it finds noisy, and outliers pull it far."""

    trains_on_density = False

    def training_log_probs(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        error, scale = (y - parameters[..., 0]) / self.target_scale, parameters[..., 1] / self.target_scale
        return scale / math.sqrt(math.pi) - mean_absolute(error, tf.square(scale))


class Ensemble(NamedTuple):
    """A network from codes, and its outputs for the rows at `places`, by members that held them out."""

    body: keras.Model
    candidates: list[Candidate]
    held_out: OutOfFold
    places: np.ndarray

    def with_outputs_moved(self, slopes: np.ndarray, shifts: np.ndarray) -> "Ensemble":
        """Changes the network itself, so that each output becomes slope · output + shift."""
        head = self.body.get_layer("head")
        head.kernel.assign(head.kernel * slopes)
        head.bias.assign(head.bias * slopes + shifts / head.bias_gain)
        return self._replace(held_out=self.held_out._replace(outputs=self.held_out.outputs * slopes + shifts))


def train_ensemble(
    job: Job, table: CodedTable, size: Size, rows: ArrayRows, *, by_subject: bool, count: int | None = None
) -> Ensemble:
    """Trains on coded rows.

    Args:
        by_subject: the folds hold whole groups of people or things.
        count: how many candidates to keep, to match another ensemble.
    """
    random = np.random.default_rng(job.seed)
    layout = len(size.candidates), size.members, random, size.shared_rows
    if by_subject and rows.subjects is not None:
        folds = Folds.of_subjects(rows.subjects, *layout)
    else:
        folds = Folds.of(
            rows.y if job.dataset.task == "classification" else np.zeros(rows.rows, int), *layout
        )
    likelihood = job.likelihood()
    if type(likelihood) is likelihoods.Heteroscedastic and not job.plan.own.get("by_nll"):
        likelihood = _TrainedOnCRPS.from_config(likelihood.get_config())
    everyone = members_network(job, table, size, size.candidates)
    model, validator = (
        job.wrap(table.for_training(everyone, likelihood), likelihood),
        FoldValidator(rows, folds),
    )
    own_rows = folds.trained.reshape(-1, folds.trained.shape[-1])
    job.fit(model, validator=validator, member_rows=own_rows, dataset=table.dataset(rows))
    outputs, losses = validator.score(model)

    kept = _best_groups(folds.by_row(losses).mean(2), count)
    candidates = [size.candidates[group] for group in kept]
    body = members_network(job, table, size, candidates, "members" if count is None else "for_new_groups")
    chosen = np.repeat(np.isin(range(len(size.candidates)), kept), size.members)
    body.set_weights([values[chosen] for values in everyone.get_weights()])

    # Where most targets are zero, the others are all needed.
    some = random.permutation(len(folds.rows))[: CALIBRATION_ROWS * (10 if likelihood.support.closed else 1)]
    held, outputs = rows.take(folds.rows[some]), folds.by_row(outputs)[some][:, kept]
    weight = held.each_weight()
    held_out = OutOfFold(outputs.reshape(held.rows, -1, job.width), less_origin(likelihood, held.y), weight)
    ensemble = Ensemble(body, candidates, held_out, folds.rows[some])
    has_total = isinstance(likelihood, LogLinked) or has_plain_logits(likelihood)
    return _with_right_total(ensemble, table, rows, likelihood) if has_total else ensemble


def _best_groups(losses: np.ndarray, count: int | None) -> list[int]:
    """From losses `[rows, groups]`: the best two, and any within a standard error of the best."""
    order = np.argsort(losses.mean(0))
    gaps = losses - losses[:, order[:1]]
    is_close = gaps.mean(0) <= gaps.std(0) / math.sqrt(len(gaps))
    return sorted(
        order[:count].tolist() if count else {*order[:2].tolist(), *np.flatnonzero(is_close).tolist()}
    )


def _with_right_total(
    ensemble: Ensemble, table: CodedTable, rows: ArrayRows, likelihood: likelihoods.Likelihood
) -> Ensemble:
    """Moves the means so that they add up to the training targets.

    An NLL gives large amounts less weight, and a training that is cut short leaves a rare class too rare.
    """
    network = table.for_training(ensemble.body, likelihood)
    rows = rows.take(np.arange(min(rows.rows, _SUMMED_ROWS)))
    with FixedBlocks().active():  # Each row goes to one member.
        parts = np.array_split(np.asarray(rows.x), math.ceil(rows.rows / _SUMMED_AT_ONCE))
        outputs = tf.concat([network(part, training=False) for part in parts], 0)
    if not isinstance(likelihood, LogLinked):
        shifts = shifts_for_shares(likelihood, outputs.numpy(), rows)
        return ensemble.with_outputs_moved(np.ones_like(shifts), shifts)
    means = np.asarray(likelihood.mean(likelihood.parameters(outputs)), np.float64)
    wanted, found = (np.average(part, 0, rows.weight) for part in (less_origin(likelihood, rows.y), means))
    shifts = np.zeros(outputs.shape[-1], np.float32)
    shifts[: len(found)] = np.log(np.where(wanted > 0, wanted / found, 1)) / likelihood.target_spread
    return ensemble.with_outputs_moved(np.ones_like(shifts), shifts)
