"""TabM (Gorishniy et al., 2025)."""

import dataclasses

import keras

from bayesian_layers.layers import DenseBatchEnsemble
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.coded_table import CodedTable, require_table
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.recipes.training.input_noise import noise_scales

_BINS, _UNITS, _DROPOUT = 24, 128, 0.1
_FEWEST_STEPS_FOR_XLA = 250


@register("tabm", models=("mlp",), distributed=False, any_likelihood=True, check=require_table)
def tabm(job: Job) -> BayesianModel:
    """BatchEnsemble on piecewise-linear features, with a last layer for each member.

    Only the first layer's factors start apart.
    """
    # Each bin is one more way to fit the noise, so a table that needs a strong decay gets few.
    bins = max(int(_BINS / max(2 * job.plan.weight_decay, 1)), 1)
    table, members = CodedTable(job.problem, bins), job.settings.ensemble_size
    job = job.with_plan(input_noise=noise_scales(job.problem))
    job = job.with_plan(clip_norm=1.0, patience=6, xla=job.plan.steps >= _FEWEST_STEPS_FOR_XLA)
    job.reseed()
    start = table.start(members)
    x = DenseBatchEnsemble(_UNITS, activation="relu", ensemble_size=members)(start.features)
    x = keras.layers.Dropout(_DROPOUT)(x)
    x = DenseBatchEnsemble(_UNITS, activation="relu", ensemble_size=members, factor_initializer="ones")(x)
    outputs = DenseMembers(job.width, dropout=_DROPOUT, ensemble_size=members, name="head")(x)
    body = job.wrap(keras.Model(start.codes, outputs, name="members"))
    dataclasses.replace(job, problem=table.data()).fit(body)
    return job.wrap(table.finish(body.network, members), body.likelihood)
