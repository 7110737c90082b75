"""`auto`: an ensemble for a table, whose size, regularisation and likelihood are chosen from the data."""

import dataclasses
import math

import keras
import numpy as np

from bayesian_layers import likelihoods
from bayesian_layers.likelihoods.positive import LogNormalByMean
from bayesian_layers.model import BayesianModel
from bayesian_layers.tabular.switch import ByGroup
from bayesian_layers.training.coded_table import CodedTable
from bayesian_layers.training.defaults import FEWEST_STEPS_FOR_XLA, Planner
from bayesian_layers.training.families import Family, better_family, bias_of, family_for, moves_for_total
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.methods._auto_ensemble import Ensemble, train_ensemble
from bayesian_layers.training.methods._auto_network import CALIBRATION_ROWS, Size, size_for
from bayesian_layers.training.noise import fit_noise_out_of_fold, fit_noise_shape, fit_spread_shape
from bayesian_layers.training.out_of_fold import OutOfFold, fit_stage
from bayesian_layers.training.trial import Held

_EPOCHS, _PATIENCE = 20, 6
_RATE = 0.1  # The layers' gains bring it down to the usual size.


def _defaults(planner: Planner) -> None:
    options, rows = planner.options, planner.dataset.train.rows
    size = size_for(planner.dataset)
    own_rows = rows - (size.shared_rows or rows // size.members)
    if planner.dataset.task == "regression" and not options.names_likelihood:
        targets, has_exposure = planner.dataset.train.targets(), bool(planner.dataset.schema.exposure)
        family = family_for(targets, has_exposure=has_exposure)
        planner.choose(family.reason, likelihood=family.likelihood)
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
    planner.derive(xla_from_steps=FEWEST_STEPS_FOR_XLA / 4)  # A step costs about four of a plain MLP's.


@METHODS.register(
    "auto",
    models=("mlp",),
    tables_only=True,
    distributed=False,
    any_likelihood=True,
    cross_validates=True,
    tries_new_groups=True,
    fits_own_noise=True,
    defaults=_defaults,
)
def auto(job: Job) -> BayesianModel:
    """Trains a group of members for each candidate, all as one network, and keeps the groups that do best.

    Each member holds out a fold of the training rows. Those choose its group's epoch and the groups, and
    then calibrate the ensemble, so no row is lost to validation.
    """
    size = size_for(job.dataset)
    table = CodedTable(job.dataset, size.bins)
    # Where the network cannot tell whose row it is, it must be right for new groups.
    by_subject = table.train.subjects is not None and table.group_column is None
    ensemble = train_ensemble(job, table, size, table.train, by_subject=by_subject)
    if family := _better_family(job, table, ensemble):
        job.tell(f"{family.reason} So the ensemble was trained again.")
        own = {"by_nll": job.options.names_likelihood}
        plan = dataclasses.replace(job.plan, likelihood=family.likelihood, own=own)
        job = dataclasses.replace(job.member(1), plan=plan)
        ensemble = train_ensemble(job, table, size, table.train, by_subject=by_subject)

    likelihood, held_out = _shaped(job, _centred(job, ensemble))
    body = ensemble.body if table.group_column is None else _with_new_groups(job, table, size, ensemble)
    members = len(ensemble.candidates) * size.members
    model = job.wrap(table.finish(body, members, likelihood), likelihood)
    fit_noise_out_of_fold(likelihood, held_out)
    scored = held_out.under(likelihood)
    is_finished = _has_spread(likelihood) and likelihood.support.closed  # It has just been fitted by the NLL.
    if not is_finished and (stage := fit_stage(scored, members)):
        model.attach(stage)
        scored = scored._replace(predictive=stage.adjust(scored.predictive))
    if job.dataset.can_train_on_validation:
        job.findings.cross_validated_nll = float(scored.nll())
    job.tell(_summary(size, ensemble, likelihood))
    return model


def _better_family(job: Job, table: CodedTable, ensemble: Ensemble) -> Family | None:
    if job.dataset.task != "regression" or job.dataset.schema.exposure:
        return None
    rows, likelihood, is_named = ensemble.held_out, job.likelihood(), job.options.names_likelihood
    if is_named and type(likelihood) is not likelihoods.Heteroscedastic:
        return None
    errors = rows.y - np.asarray(rows.under(likelihood).predictive.mean)
    family = better_family(likelihood, table.train.y, errors, rows.weight)
    if family and is_named:
        return Family(
            job.plan.likelihood, "The errors are skewed, and only a Normal's NLL then finds the mean."
        )
    return family


def _centred(job: Job, ensemble: Ensemble) -> Ensemble:
    """Removes a Normal's or a mixture's bias: by a factor for targets that are never negative."""
    likelihood, rows, count = job.likelihood(), ensemble.held_out, job.dataset.num_outputs
    if isinstance(likelihood, likelihoods.MixtureNormal):
        return ensemble.with_outputs_moved(*moves_for_total(likelihood, rows))
    if type(likelihood) is not likelihoods.Heteroscedastic:
        return ensemble
    centres = rows.outputs[..., :count].mean(1)
    bias = bias_of(likelihood.standardised(rows.y) - centres, rows.weight)
    zero = likelihood.standardised(np.zeros(count))
    level = np.average(centres, 0, rows.weight) - zero
    is_factor = (rows.y.min(0) >= 0) & (level > 2 * np.abs(bias)) & (not likelihood.has_origin)
    growth = np.divide(bias, level, out=np.zeros(count), where=is_factor)
    slopes, shifts = np.ones(job.width, np.float32), np.zeros(job.width, np.float32)
    slopes[:count], shifts[:count] = 1 + growth, np.where(is_factor, -growth * zero, bias)
    return ensemble.with_outputs_moved(slopes, shifts)


def _has_spread(likelihood: likelihoods.Likelihood) -> bool:
    """Whether its second outputs are spreads that leave the mean alone."""
    families = (likelihoods.NegativeBinomial, likelihoods.Gamma, likelihoods.Hurdle, LogNormalByMean)
    return isinstance(likelihood, families)


def _shaped(job: Job, ensemble: Ensemble) -> tuple[likelihoods.Likelihood, OutOfFold]:
    """Fits the noise's size and tail to the held-out rows. Returns the likelihood, and the rows anew."""
    likelihood, rows, is_free = job.likelihood(), ensemble.held_out, not job.options.names_likelihood
    if type(likelihood) is likelihoods.Heteroscedastic:
        shape = fit_noise_shape(rows, likelihood, heavy_tails=is_free)
        if shape.df:
            likelihood = likelihoods.StudentT(df=shape.df).scaled_to(job.dataset.train.targets())
    elif _has_spread(likelihood):
        families, config = [likelihood], likelihood.get_config()
        if is_free and isinstance(likelihood, likelihoods.Gamma):
            families.append(LogNormalByMean.from_config(config))
        elif is_free and isinstance(likelihood, likelihoods.Hurdle):
            families.append(likelihoods.Hurdle.from_config(config | {"amounts": "log-normal"}))
        likelihood, shape = fit_spread_shape(rows, families)
    else:
        return likelihood, rows
    slopes, shifts = np.ones(job.width, np.float32), np.zeros(job.width, np.float32)
    slopes[_spreads(job)], shifts[_spreads(job)] = shape.slope, shape.shift
    return likelihood, ensemble.with_outputs_moved(slopes, shifts).held_out


def _spreads(job: Job) -> np.ndarray:
    """Which outputs are the second of their target."""
    return np.arange(job.width) // job.dataset.num_outputs == 1


def _with_new_groups(job: Job, table: CodedTable, size: Size, known: Ensemble) -> keras.Model:
    """Adds an ensemble for new groups, which reads no ID, and whose members hold out whole groups.

    The noise stays that of known groups. What a new one adds to it is measured afterwards.
    """
    count, likelihood = len(known.candidates), job.likelihood()
    new = train_ensemble(job.member(2), table, size, table.without_ids(), by_subject=True, count=count)
    new = _centred(job, new)
    rows = job.dataset.train.in_memory().take(new.places[:CALIBRATION_ROWS])
    mean = new.held_out.under(likelihood).predictive.with_origin(likelihood.origin).mean
    job.trials["new"] = Held(rows, np.asarray(mean, np.float64)[:CALIBRATION_ROWS])
    is_shaped = type(likelihood) is likelihoods.Heteroscedastic or _has_spread(likelihood)
    switch = ByGroup(column=table.group_column or 0, switched=(~(_spreads(job) & is_shaped)).tolist())
    codes = keras.Input(known.body.input.shape[1:])
    return keras.Model(codes, switch([known.body(codes), new.body(codes), codes]), name="by_group")


def _summary(size: Size, ensemble: Ensemble, likelihood: likelihoods.Likelihood) -> str:
    judge = (
        f"{size.shared_rows:,} held-out rows" if size.shared_rows else f"{size.members}-fold cross-validation"
    )
    name = type(likelihood).__name__.removesuffix("ByMean")
    df = f" with {likelihood.df:g} degrees of freedom" if getattr(likelihood, "df", None) else ""
    amounts = f" of {likelihood.amounts} amounts" if isinstance(likelihood, likelihoods.Hurdle) else ""
    return (
        f"By {judge}, chose an ensemble of {len(ensemble.candidates) * size.members} networks "
        f"({', '.join(candidate.name for candidate in ensemble.candidates)}) "
        f"of {'-'.join(map(str, size.hidden_units))} units, and a {name} likelihood{df}{amounts}."
    )
