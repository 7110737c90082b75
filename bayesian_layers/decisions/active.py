"""Active learning: which rows of a pool to label next."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from scipy import special

from bayesian_layers._arguments import require_count
from bayesian_layers._progress import progress
from bayesian_layers.decisions._summaries import class_draws
from bayesian_layers.predictive import Predictive

_SHORTLIST_BYTES = 2**26
_LABELLINGS = 1024
_CHUNK = 2**22  # Joint probabilities computed at a time.


@progress("Selecting rows")
def select_rows(
    pool: Predictive | Iterable[Predictive],
    count: int,
    *,
    method: Literal["entropy", "bald", "batch-bald"] = "bald",
    seed: int | None = 0,
) -> np.ndarray:
    """Chooses which unlabelled rows to label next, for active learning with classes.

    ```python
    chosen = bl.decisions.select_rows(model.iter_predictive(x_pool), 10, method="batch-bald")
    ```

    `"batch-bald"` chooses among the rows of highest BALD score whose draws fit in 64 MiB. It is exact while
    its earlier picks have at most 1,024 possible labellings.

    Args:
        pool: the `Predictive` of the unlabelled rows, or those of consecutive batches. They are read once,
            and must come from one seed, so that they share their draws.
        count: how many rows to choose.
        method: `"entropy"` ranks rows by total uncertainty, and `"bald"` by mutual information (Houlsby et
            al., 2011). `"batch-bald"` adds rows one at a time to maximise their joint information, which
            avoids near-copies (Kirsch et al., 2019). That cannot exceed log(draws) in all, so keep `count`
            small or take more draws.
        seed: for `"batch-bald"`, which samples the labels of its earlier picks once there are too many to
            list.

    Returns:
        The chosen rows' positions in the pool, best first.
    """
    require_count(count=count)
    if method not in ("entropy", "bald", "batch-bald"):
        raise ValueError(f"Expected `method` to be 'entropy', 'bald' or 'batch-bald'. Received: {method!r}")
    rows, scores, draws = _shortlist([pool] if isinstance(pool, Predictive) else pool, count, method)
    if method != "entropy" and np.ptp(draws, axis=1).max() == 0:
        raise ValueError(
            f"{method!r} needs draws that differ, and these do not. Use a Bayesian model, or 'entropy'."
        )
    if method != "batch-bald":
        return rows
    return rows[_batch_bald(draws, scores, count, np.random.default_rng(seed))]


def _shortlist(pool: Iterable[Predictive], count: int, method: str) -> tuple[np.ndarray, ...]:
    """The best rows by their own score, in falling order: their positions, scores and draws."""

    def best_of(batches: list[tuple[np.ndarray, ...]], size: int) -> tuple[np.ndarray, ...]:
        joined = [np.concatenate(part) for part in zip(*batches, strict=True)]
        best = np.argsort(-joined[1], kind="stable")[:size]
        return tuple(part[best] for part in joined)

    kept: list[tuple[np.ndarray, ...]] = []
    total = room = 0
    for predictive in pool:
        draws = np.asarray(class_draws(predictive, "Active learning"))
        if not len(draws):
            continue
        scores = np.asarray(predictive.entropy if method == "entropy" else predictive.mutual_information)
        parts: tuple[np.ndarray, ...] = (total + np.arange(len(draws)), scores, draws)
        total += len(draws)
        kept.append(parts)
        room = max(count, _SHORTLIST_BYTES // draws[0].nbytes) if method == "batch-bald" else count
        if sum(len(part[0]) for part in kept) > 2 * room:  # Seldom, so that time stays linear in the pool.
            kept = [best_of(kept, room)]
    if total < count:
        problem = f"holds only {total} rows" if total else "is empty"
        raise ValueError(f"Expected a pool of at least {count} rows to choose from, but it {problem}.")
    return best_of(kept, room)


def _gains(draws: np.ndarray, weights: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """I(y; w | earlier labels) for each row of `draws` `[rows, draws, classes]`.

    Labelling m of the earlier picks has probability `chances[m]`, and reweights the draws by `weights[m]`.
    """
    draws = draws.astype(np.float64)
    within = special.entr(draws).sum(axis=2) @ (chances @ weights)
    return special.entr(weights @ draws).sum(axis=2) @ chances - within


def _batch_bald(draws: np.ndarray, scores: np.ndarray, count: int, random: np.random.Generator) -> list[int]:
    """Lazy greedy selection: a row's gain only falls as others are picked, so its last one is a bound."""
    _, size, classes = draws.shape
    weights, chances = np.full((1, size), 1 / size), np.ones(1)
    bounds, picks = scores.astype(np.float64), list[int]()
    for _ in range(count):
        order = np.argsort(-bounds, kind="stable")[: len(bounds) - len(picks)]
        step, best = max(1, min(64, _CHUNK // (len(chances) * classes))), order[0]
        for start in range(0, len(order), step):
            rows = order[start : start + step]
            if start and bounds[rows[0]] <= bounds[best]:
                break
            bounds[rows] = _gains(draws[rows], weights, chances)
            best = max(best, rows[bounds[rows].argmax()], key=bounds.__getitem__)
        picks.append(int(best))
        bounds[best] = -np.inf

        joint = (weights[:, None, :] * draws[best].T).reshape(-1, size)  # [labellings x classes, draws]
        chances = np.repeat(chances, classes) * joint.sum(axis=1)
        chances /= chances.sum()
        if len(chances) > _LABELLINGS:  # Systematic resampling keeps each labelling's expected share.
            points = (np.arange(_LABELLINGS) + random.random()) / _LABELLINGS
            hits = np.searchsorted(np.cumsum(chances), points).clip(max=len(chances) - 1)
            chances = np.bincount(hits, minlength=len(chances)) / _LABELLINGS
        joint, chances = joint[chances > 0], chances[chances > 0]
        weights = joint / joint.sum(axis=1, keepdims=True)
    return picks
