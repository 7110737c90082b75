"""TabM (Gorishniy et al., 2025)."""

import keras
import numpy as np

from bayesian_layers.layers import DenseBatchEnsemble
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.coded_table import CodedTable
from bayesian_layers.training.defaults import FEWEST_STEPS_FOR_XLA, Planner
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS

_BINS, _UNITS, _DROPOUT = 24, 128, 0.1
_ROWS_OF_A_BIN = 50


def _defaults(planner: Planner) -> None:
    bins = _BINS / max(2 * planner.plan.weight_decay, 1)
    if planner.dataset.task == "classification":  # The rows outside the commonest class carry the evidence.
        counts = np.bincount(planner.dataset.train.targets())
        bins = min(bins, (counts.sum() - counts.max()) / _ROWS_OF_A_BIN)
    planner.choose_own(
        "Each bin is one more way to fit the noise, so a table that tells little gets few.",
        bins=max(int(bins), 1),
    )
    planner.choose("These suit TabM.", clip_norm=1.0, patience=6)
    planner.derive(xla_from_steps=FEWEST_STEPS_FOR_XLA / 4)  # A step costs about four of a plain MLP's.


@METHODS.register(
    "tabm", models=("mlp",), tables_only=True, distributed=False, any_likelihood=True, defaults=_defaults
)
def tabm(job: Job) -> BayesianModel:
    """BatchEnsemble on piecewise-linear features, with a last layer for each member.

    Only the first layer's factors start apart.
    """
    table, members = CodedTable(job.dataset, job.plan.own["bins"]), job.options.ensemble_size
    job.reseed()
    start = table.start(members)
    x = DenseBatchEnsemble(_UNITS, activation="relu", ensemble_size=members)(start.features)
    x = keras.layers.Dropout(_DROPOUT)(x)
    x = DenseBatchEnsemble(_UNITS, activation="relu", ensemble_size=members, factor_initializer="ones")(x)
    outputs = DenseMembers(job.width, dropout=_DROPOUT, ensemble_size=members, name="head")(x)
    body, likelihood = keras.Model(start.codes, outputs, name="members"), job.likelihood()
    job.fit(job.wrap(table.for_training(body, likelihood), likelihood), dataset=table.dataset())
    return job.wrap(table.finish(body, members, likelihood), likelihood)
