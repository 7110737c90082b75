"""`auto`: an ensemble for a table, whose size, regularisation and likelihood are chosen from the data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers import likelihoods
from bayesian_layers.inference._posterior import learned_noise
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.metrics.crps import mean_absolute
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.coded_table import CodedTable, require_table
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.training.folds import Folds, KeepBestOfEachGroup
from bayesian_layers.recipes.training.input_noise import noise_scales
from bayesian_layers.recipes.training.out_of_fold import OutOfFold, fit_noise_shape, fit_stage
from bayesian_layers.tabular.gates import GatedDenseMembers


class Candidate(NamedTuple):
    """The settings of one group of members.

    Attributes:
        decay: of the weights, summed over all the steps at the peak learning rate.
        roughness: as in `GatedDenseMembers`.
    """

    name: str
    decay: float
    dropout: float
    roughness: float


class Size(NamedTuple):
    """The network and its training.

    Attributes:
        members: of each candidate.
        batch_size: of each member.
        shared_rows: held out by every member; None for cross-validation.
    """

    candidates: tuple[Candidate, ...]
    members: int
    hidden_units: tuple[int, ...]
    bins: int
    batch_size: int
    steps: int
    shared_rows: int | None = None


_DETAILED = Candidate("detailed", 0.9, 0.0, 1.0)
_SPARSE = Candidate("sparse", 4.2, 0.1, 1.0)
_SMOOTH = Candidate("smooth", 1.5, 0.0, 0.0)
_CAUTIOUS = Candidate("cautious", 18.0, 0.1, 0.4)
_SIMPLE = Candidate("simple", 21.0, 0.1, 0.0)

_FEW_ROWS, _CROSS_VALIDATED_ROWS = 3000, 10_000
_CALIBRATION_ROWS = 10_000
_EPOCHS, _PATIENCE = 20, 6
_RATE = 0.1  # The layers' gains bring it down to the usual size.
_FEWEST_STEPS_FOR_XLA = 250


def size_for(rows: int) -> Size:
    """A small table affords many members and needs them; a large one needs wider members and more steps."""
    if rows < _CROSS_VALIDATED_ROWS:
        is_small = rows < _FEW_ROWS
        return Size(
            candidates=(_DETAILED, _SPARSE, _SMOOTH, _CAUTIOUS) + (_SIMPLE,) * is_small,
            members=min(rows, 5),
            hidden_units=(64, 64),
            bins=16 if is_small else 24,
            batch_size=64 if is_small else 128,
            steps=min(2 * rows + 40, 600 + rows // 8),
        )
    growth = rows / _CROSS_VALIDATED_ROWS
    return Size(
        candidates=(_DETAILED._replace(decay=3.0, roughness=0.3), _SPARSE._replace(decay=10.0, dropout=0.0)),
        members=2,
        hidden_units=(64, 64) if rows < 50_000 else (128, 128),
        bins=48,
        batch_size=256,
        steps=round(1200 * growth**0.5),
        shared_rows=min(rows // 10, _CALIBRATION_ROWS),
    )


class _TrainedOnCRPS(likelihoods.Heteroscedastic):
    """Under the NLL a network neglects the rows that it finds noisy, and outliers pull it far."""

    trains_on_density = False

    def training_log_probs(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        error, scale = (y - parameters[..., 0]) / self.target_scale, parameters[..., 1] / self.target_scale
        return scale / math.sqrt(math.pi) - mean_absolute(error, tf.square(scale))


def _check(job: Job) -> None:
    require_table(job)
    if job.problem.train.rows < 2:
        raise ValueError("auto needs at least 2 rows, to hold one out; got 1 sample.")


@register("auto", models=("mlp",), distributed=False, any_likelihood=True, holds_out_rows=True, check=_check)
def auto(job: Job) -> BayesianModel:
    """Trains a group of members for each candidate, all as one network, and keeps the groups that do best.

    Each member holds out a fold of the training rows. Those choose its group's epoch and the groups, and
    then calibrate the ensemble, so no row is lost to validation.
    """
    size, random = size_for(job.problem.train.rows), np.random.default_rng(job.seed)
    table, is_free = (
        CodedTable(job.problem, size.bins),
        job.problem.task == "regression" and not job.names_likelihood,
    )
    if is_free:
        job = job.with_settings(likelihood="heteroscedastic")
    rows = table.train
    labels = rows.y if job.problem.task == "classification" else np.zeros(rows.rows, int)
    folds = Folds.of(labels, len(size.candidates), size.members, random, size.shared_rows)
    trained, outputs, losses = _train(job, table, size, folds)

    kept = _best_groups(folds.by_row(losses).mean(2))
    candidates = [size.candidates[group] for group in kept]
    body = _network(job, table, size, candidates)
    chosen = np.repeat(np.isin(range(len(size.candidates)), kept), size.members)
    body.set_weights([values[chosen] for values in trained.network.get_weights()])

    some = random.permutation(len(folds.rows))[:_CALIBRATION_ROWS]
    held, outputs = rows.take(folds.rows[some]), folds.by_row(outputs)[some][:, kept]
    weight = np.ones(held.rows, np.float32) if held.weight is None else held.weight
    held_out = OutOfFold(outputs.reshape(held.rows, -1, job.width), held.y, weight)
    model = _calibrated(job, table, body, held_out, is_free)
    job.tell(_summary(size, candidates, model))
    return model


def _network(job: Job, table: CodedTable, size: Size, candidates: Sequence[Candidate]) -> keras.Model:
    """From codes to outputs. Weights are of size 1, and each layer's gain allows for its number of inputs."""
    job.reseed()
    members = [candidate for candidate in candidates for _ in range(size.members)]
    start, normal = table.start(len(members)), keras.initializers.RandomNormal

    def options(gain: float, spread: float, bias_spread: float) -> dict[str, Any]:
        initializers = {"kernel_initializer": normal(0, spread), "bias_initializer": normal(0, bias_spread)}
        return {"ensemble_size": len(members), "gain": gain, "bias_gain": 0.2, **initializers}

    first = options(start.codes.shape[1] ** -0.5, 0.5, 1.5) | start.layout
    x = GatedDenseMembers(size.hidden_units[0], "silu", roughness=[m.roughness for m in members], **first)(
        start.features
    )
    dropout = [member.dropout for member in members]
    for units in size.hidden_units[1:]:
        x = DenseMembers(units, "silu", dropout=dropout, **options((2 / x.shape[1]) ** 0.5, 1.0, 1.5))(x)
    head = DenseMembers(job.width, dropout=dropout, name="head", **options((2 / x.shape[1]) ** 0.5, 0.1, 0.0))
    network = keras.Model(start.codes, head(x), name="members")
    if job.problem.task == "classification":  # Or the first steps would go on learning how rare a class is.
        counts = 1 + np.bincount(table.train.y, table.train.weight, job.problem.num_outputs)
        kernel, bias = head.get_weights()
        bias[:, : len(counts)] += (np.log(counts) - np.log(counts).mean()) / head.bias_gain
        head.set_weights([kernel, bias])
    return network


def _train(
    job: Job, table: CodedTable, size: Size, folds: Folds
) -> tuple[BayesianModel, np.ndarray, np.ndarray]:
    """The model of all the candidates, and its members' outputs and losses on their folds."""
    settings, own_rows = job.settings, folds.trained.shape[-1]
    batch_size = min(settings.batch_size or size.batch_size, own_rows)
    epochs = settings.epochs or min(_EPOCHS, size.steps // 10)
    steps_per_epoch = own_rows // batch_size if settings.epochs else math.ceil(size.steps / epochs / 10) * 10
    decays = np.repeat([one.decay for one in size.candidates], size.members) / (_RATE * size.steps)
    job = job.with_plan(
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        batch_size=batch_size,
        learning_rate=settings.learning_rate or _RATE,
        warmup=0.03,
        beta_2=0.97,
        averaged=1 / 30,
        weight_decay=decays.astype(np.float32)[:, None, None],
        input_noise=noise_scales(job.problem),
        xla=epochs * steps_per_epoch >= _FEWEST_STEPS_FOR_XLA,
    )
    likelihood = job.likelihood()
    if type(likelihood) is likelihoods.Heteroscedastic:
        likelihood = _TrainedOnCRPS.from_config(likelihood.get_config())
    model = job.wrap(_network(job, table, size, size.candidates), likelihood)
    keeper = KeepBestOfEachGroup(table.train, folds, _PATIENCE)
    coded = dataclasses.replace(job, problem=table.data(with_validation=False))
    coded.by_member(folds.trained.reshape(-1, own_rows)).fit(model, validator=keeper)
    return model, *keeper.score()


def _best_groups(losses: np.ndarray) -> list[int]:
    """From losses `[rows, groups]`: the best two, and any within a standard error of the best."""
    order = np.argsort(losses.mean(0))
    gaps = losses - losses[:, order[:1]]
    is_close = gaps.mean(0) <= gaps.std(0) / math.sqrt(len(gaps))
    return sorted({*order[:2].tolist(), *np.flatnonzero(is_close).tolist()})


def _calibrated(
    job: Job, table: CodedTable, body: keras.Model, rows: OutOfFold, is_free: bool
) -> BayesianModel:
    likelihood, head, targets = job.likelihood(), body.get_layer("head"), job.problem.num_outputs
    if type(likelihood) is likelihoods.Heteroscedastic:
        shape = fit_noise_shape(rows, likelihood, heavy_tails=is_free)
        slopes = np.repeat(np.array([1, shape.slope], np.float32), targets)
        shifts = np.concatenate([np.zeros_like(shape.shift), shape.shift])
        head.kernel.assign(head.kernel * slopes)
        head.bias.assign(head.bias * slopes + shifts / head.bias_gain)
        rows = rows._replace(outputs=rows.outputs * slopes + shifts)
        if shape.df:
            likelihood = likelihoods.StudentT(df=shape.df).scaled_to(table.train.y)
    model = job.wrap(table.finish(body, head.ensemble_size), likelihood)
    if learned_noise(model) is not None:
        errors = rows.under(likelihood).predictive.mean - rows.y
        likelihood.fit_noise(np.average(np.square(errors), 0, rows.weight))
    if stage := fit_stage(rows.under(likelihood), head.ensemble_size):
        model.attach(stage)
    return model


def _summary(size: Size, kept: Sequence[Candidate], model: BayesianModel) -> str:
    judge = (
        f"{size.shared_rows:,} held-out rows" if size.shared_rows else f"{size.members}-fold cross-validation"
    )
    df = f" with {model.likelihood.df:g} degrees of freedom" if getattr(model.likelihood, "df", None) else ""
    return (
        f"By {judge}, chose an ensemble of {len(kept) * size.members} networks "
        f"({', '.join(candidate.name for candidate in kept)}) "
        f"of {'-'.join(map(str, size.hidden_units))} units, "
        f"and a {type(model.likelihood).__name__} likelihood{df}."
    )
