"""The candidates that `auto` tries, and the one network that holds them all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from bayesian_layers.data import Dataset
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.likelihoods import Bernoulli, Categorical
from bayesian_layers.tabular.gates import GatedDenseMembers
from bayesian_layers.training.class_shares import prior_logits
from bayesian_layers.training.coded_table import CodedTable
from bayesian_layers.training.job import Job


class Candidate(NamedTuple):
    """The settings of one group of members.

    Attributes:
        decay: of the weights, summed over all the steps at the peak learning rate.
        ramp_scale: as in `GatedDenseMembers`.
    """

    name: str
    decay: float
    dropout: float
    ramp_scale: float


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
CALIBRATION_ROWS = 10_000


def size_for(dataset: Dataset) -> Size:
    """A small table affords many members and needs them; a large one needs wider members and more steps."""
    own_rows, dataset = dataset.train.rows, dataset.trial_of or dataset
    rows = dataset.train.rows
    events = dataset.train.targets().any(-1).sum() if dataset.task == "regression" else rows
    # A large table with few events tells as little as a small one.
    if rows >= _CROSS_VALIDATED_ROWS and events < min(_FEW_ROWS, rows / 5):
        return Size((_SMOOTH._replace(decay=6.0), _CAUTIOUS, _SIMPLE), 4, (32, 32), 8, 512, steps=600)
    if rows < _CROSS_VALIDATED_ROWS:
        is_small = rows < _FEW_ROWS
        return Size(
            candidates=(_DETAILED, _SPARSE, _SMOOTH, _CAUTIOUS) + (_SIMPLE,) * is_small,
            members=min(own_rows, 5),
            hidden_units=(64, 64),
            bins=16 if is_small else 24,
            batch_size=64 if is_small else 128,
            steps=min(2 * rows + 40, 600 + rows // 8),
        )
    growth = rows / _CROSS_VALIDATED_ROWS
    return Size(
        candidates=(_DETAILED._replace(decay=3.0, ramp_scale=0.3), _SPARSE._replace(decay=10.0, dropout=0.0)),
        members=2,
        hidden_units=(64, 64) if rows < 50_000 else (128, 128),
        bins=48,
        batch_size=256,
        steps=round(1200 * growth**0.5),
        shared_rows=min(own_rows // 10, CALIBRATION_ROWS),
    )


def members_network(
    job: Job, table: CodedTable, size: Size, candidates: Sequence[Candidate], name: str = "members"
) -> keras.Model:
    """From codes to outputs. Weights are of size 1, and each layer's gain allows for its number of inputs."""
    job.reseed()
    members = [candidate for candidate in candidates for _ in range(size.members)]
    start, normal = table.start(len(members)), keras.initializers.RandomNormal

    def options(gain: float, spread: float, bias_spread: float) -> dict[str, Any]:
        initializers = {"kernel_initializer": normal(0, spread), "bias_initializer": normal(0, bias_spread)}
        return {"ensemble_size": len(members), "gain": gain, "bias_gain": 0.2, **initializers}

    first = options(start.codes.shape[1] ** -0.5, 0.5, 1.5) | start.layout
    x = GatedDenseMembers(size.hidden_units[0], "silu", ramp_scale=[m.ramp_scale for m in members], **first)(
        start.features
    )
    dropout = [member.dropout for member in members]
    for units in size.hidden_units[1:]:
        x = DenseMembers(units, "silu", dropout=dropout, **options((2 / x.shape[1]) ** 0.5, 1.0, 1.5))(x)
    head: Any
    head = DenseMembers(job.width, dropout=dropout, name="head", **options((2 / x.shape[1]) ** 0.5, 0.1, 0.0))
    network = keras.Model(start.codes, head(x), name=name)
    if job.dataset.task != "regression":  # Or the first steps would go on learning how rare a class is.
        kind = Bernoulli() if job.dataset.task == "multilabel" else Categorical()
        prior, (kernel, bias) = prior_logits(kind, table.train, job.dataset.num_outputs), head.get_weights()
        bias[:, : len(prior)] += prior / head.bias_gain
        head.set_weights([kernel, bias])
    return network
