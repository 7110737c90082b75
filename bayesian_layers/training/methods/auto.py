"""`auto`: an ensemble for a table, whose size, regularisation and likelihood are chosen from the data."""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers import likelihoods
from bayesian_layers.metrics.crps import mean_absolute
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.coded_table import CodedTable
from bayesian_layers.training.defaults import FEWEST_STEPS_FOR_XLA, Planner
from bayesian_layers.training.folds import Folds, FoldValidator, less_origin
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import register
from bayesian_layers.training.methods._auto_network import (
    CALIBRATION_ROWS,
    Candidate,
    Size,
    members_network,
    size_for,
)
from bayesian_layers.training.noise import fit_noise_out_of_fold, fit_noise_shape
from bayesian_layers.training.out_of_fold import OutOfFold, fit_stage

_EPOCHS, _PATIENCE = 20, 6
_RATE = 0.1  # The layers' gains bring it down to the usual size.


class _TrainedOnCRPS(likelihoods.Heteroscedastic):
    """Under the NLL a network neglects the rows that it finds noisy, and outliers pull it far."""

    trains_on_density = False

    def training_log_probs(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        error, scale = (y - parameters[..., 0]) / self.target_scale, parameters[..., 1] / self.target_scale
        return scale / math.sqrt(math.pi) - mean_absolute(error, tf.square(scale))


def _defaults(planner: Planner) -> None:
    options, rows = planner.options, planner.dataset.train.rows
    size = size_for(rows)
    own_rows = rows - (size.shared_rows or rows // size.members)
    if planner.dataset.task == "regression" and not options.names_likelihood:
        planner.choose(
            "Each row gets its own noise, with heavy tails if the errors show them.",
            likelihood="heteroscedastic",
        )
    batch_size = min(options.batch_size or size.batch_size, own_rows)
    epochs = options.epochs or min(_EPOCHS, size.steps // 10)
    steps_per_epoch = own_rows // batch_size if options.epochs else math.ceil(size.steps / epochs / 10) * 10
    decays = np.repeat([one.decay for one in size.candidates], size.members) / (_RATE * size.steps)
    planner.choose(
        f"These suit an ensemble on {rows:,} rows, whose groups differ in their decay.",
        epochs=epochs,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        learning_rate=_RATE,
        weight_decay=decays.astype(np.float32)[:, None, None],
        patience=_PATIENCE,
    )
    planner.derive(batch_size=batch_size, warmup=0.03, beta_2=0.97, averaged=1 / 30)
    planner.derive(xla_from_steps=FEWEST_STEPS_FOR_XLA / 4)  # Its steps cost as much more.


@register(
    "auto",
    models=("mlp",),
    tables_only=True,
    distributed=False,
    any_likelihood=True,
    cross_validates=True,
    fits_own_noise=True,
    defaults=_defaults,
)
def auto(job: Job) -> BayesianModel:
    """Trains a group of members for each candidate, all as one network, and keeps the groups that do best.

    Each member holds out a fold of the training rows. Those choose its group's epoch and the groups, and
    then calibrate the ensemble, so no row is lost to validation.
    """
    size, random = size_for(job.dataset.train.rows), np.random.default_rng(job.seed)
    table = CodedTable(job.dataset, size.bins)
    rows = table.train
    labels = rows.y if job.dataset.task == "classification" else np.zeros(rows.rows, int)
    folds = Folds.of(labels, len(size.candidates), size.members, random, size.shared_rows)
    trained, outputs, losses = _train(job, table, size, folds)

    kept = _best_groups(folds.by_row(losses).mean(2))
    candidates = [size.candidates[group] for group in kept]
    body = members_network(job, table, size, candidates)
    chosen = np.repeat(np.isin(range(len(size.candidates)), kept), size.members)
    body.set_weights([values[chosen] for values in trained.network.get_weights()])

    some = random.permutation(len(folds.rows))[:CALIBRATION_ROWS]
    held, outputs = rows.take(folds.rows[some]), folds.by_row(outputs)[some][:, kept]
    weight = np.ones(held.rows, np.float32) if held.weight is None else held.weight
    held_out = OutOfFold(
        outputs.reshape(held.rows, -1, job.width), less_origin(trained.likelihood, held.y), weight
    )
    model = _calibrated(job, table, body, held_out)
    job.tell(_summary(size, candidates, model))
    return model


def _train(
    job: Job, table: CodedTable, size: Size, folds: Folds
) -> tuple[BayesianModel, np.ndarray, np.ndarray]:
    """The model of all the candidates, and its members' outputs and losses on their folds."""
    likelihood = job.likelihood()
    if type(likelihood) is likelihoods.Heteroscedastic:
        likelihood = _TrainedOnCRPS.from_config(likelihood.get_config())
    model = job.wrap(members_network(job, table, size, size.candidates), likelihood)
    validator, own_rows = (
        FoldValidator(table.train, folds),
        folds.trained.reshape(-1, folds.trained.shape[-1]),
    )
    job.fit(model, validator=validator, member_rows=own_rows, dataset=table.dataset(with_validation=False))
    return model, *validator.score(model)


def _best_groups(losses: np.ndarray) -> list[int]:
    """From losses `[rows, groups]`: the best two, and any within a standard error of the best."""
    order = np.argsort(losses.mean(0))
    gaps = losses - losses[:, order[:1]]
    is_close = gaps.mean(0) <= gaps.std(0) / math.sqrt(len(gaps))
    return sorted({*order[:2].tolist(), *np.flatnonzero(is_close).tolist()})


def _calibrated(
    job: Job,
    table: CodedTable,
    body: keras.Model,
    rows: OutOfFold,
) -> BayesianModel:
    likelihood, head, targets = job.likelihood(), body.get_layer("head"), job.dataset.num_outputs
    if type(likelihood) is likelihoods.Heteroscedastic:
        shape = fit_noise_shape(rows, likelihood, heavy_tails=not job.options.names_likelihood)
        slopes = np.repeat(np.array([1, shape.slope], np.float32), targets)
        shifts = np.concatenate([np.zeros_like(shape.shift), shape.shift])
        head.kernel.assign(head.kernel * slopes)
        head.bias.assign(head.bias * slopes + shifts / head.bias_gain)
        rows = rows._replace(outputs=rows.outputs * slopes + shifts)
        if shape.df:
            likelihood = likelihoods.StudentT(df=shape.df).scaled_to(table.train.y)
    model = job.wrap(table.finish(body, head.ensemble_size), likelihood)
    fit_noise_out_of_fold(likelihood, rows)
    scored = rows.under(likelihood)
    if stage := fit_stage(scored, head.ensemble_size):
        model.attach(stage)
        scored = scored._replace(predictive=stage.adjust(scored.predictive))
    if job.dataset.can_train_on_validation:
        job.findings.cross_validated_nll = float(scored.nll())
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
