"""Method recipes: what each name given to `--method`, or to an estimator's `method`, does.

A recipe is a function from a `Job` (see `recipes/job.py`) to a trained `BayesianModel`. The runner
scores, saves and exports whatever it returns. To add one, decorate it:

    @register("rank1", ood_score="confidence")
    def rank1(job: Job) -> bl.BayesianModel:
        return job.fit(job.wrap(job.network("rank1")))

A recipe's module is imported only when the method is chosen, so `--help` needs no TensorFlow.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bayesian_layers._registry import Registry

if TYPE_CHECKING:
    from bayesian_layers.recipes.job import Job

Train = Callable[["Job"], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to get one method's model, and where the method applies.

    Attributes:
        train: makes the trained `BayesianModel`. After a kill it is called again from the top: each
            `job.fit` inside it resumes or reloads, and everything else runs anew, so it must be seeded.
        ood_score: the method's one out-of-distribution score for classes. Regression uses `variance`.
        tasks: the tasks that it fits.
        models: the architectures (`mlp`, `lenet`, `wrn`, `bert`) that it fits; None for all.
        distributed: False if it works outside `fit`; other strategies and `--augmix` are then refused.
        any_likelihood: whether it takes other likelihoods than the Gaussian and the categorical one, which
            `job.network` and `job.wrap` follow.
        holds_out_rows: whether it validates on some of the training rows, and needs no others.
        check: raises `ValueError` for a job that it cannot do (too many rows, say), before any
            method of the run is trained.
    """

    train: Train
    ood_score: str = "confidence"
    tasks: tuple[str, ...] = ("classification", "regression")
    models: tuple[str, ...] | None = None
    distributed: bool = True
    any_likelihood: bool = False
    holds_out_rows: bool = False
    check: Callable[["Job"], None] | None = None


RECIPES: Registry[Recipe] = Registry("methods", __name__)


def register(name: str, **fields: Any) -> Callable[[Train], Train]:
    """A decorator that makes a function the recipe of `--method name`."""

    def add(train: Train) -> Train:
        RECIPES.add(name, Recipe(train=train, **fields))
        return train

    return add
