"""Which figures are shown, what they are called, and which method is best at each."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayesian_layers.evaluation.paired import paired_interval

Results = dict[str, Any]

PLAIN = "deterministic"
# The columns that a narrow terminal goes without, in the order in which they go.
_DISPENSABLE = ("OOD AUPR", "Brier", "CRPS", "Parameters", "Latency (ms)", "Shifted NLL", "ECE")


def title_of(key: str) -> str:
    """A score's or a corruption's name, as it is written in prose."""
    special = {"odin": "ODIN", "gp_variance": "GP variance", "dempster_shafer": "Dempster-Shafer"}
    special |= {"knn": "Nearest neighbours", "relative-mahalanobis": "Relative Mahalanobis"}
    return special.get(key, key.replace("_", " ").capitalize().replace("Jpeg", "JPEG"))


def percent(value: float) -> str:
    return f"{value:.2%}"


def number(value: float) -> str:
    """Formats to four significant digits and at most four decimals. Extreme values get an exponent."""
    if value == 0 or not 1e-4 <= abs(value) < 1e9:
        return f"{value:.3g}"
    return f"{value:,.{min(4, max(0, 3 - math.floor(math.log10(abs(value)))))}f}"


@dataclasses.dataclass(frozen=True)
class ScoreColumn:
    """One figure in a table.

    `ideal` is its best possible value: infinite if higher or lower is better, None if it is not ranked.
    """

    group: str | None
    key: str
    title: str
    meaning: str
    ideal: float | None = -math.inf
    write: Callable[[Any], str] = number

    def figures(self, entry: Results) -> Results:
        return entry if self.group is None else entry.get(self.group, {})

    def value(self, entry: Results) -> Any:
        return self.figures(entry).get(self.key)

    def interval(self, entry: Results) -> list[float] | None:
        return self.figures(entry).get("intervals", {}).get(self.key)

    def difference(self, old: Results, new: Results) -> tuple[float, float]:
        """The 95% interval of new less old: the paired one, as in `bl.evaluation.compare`.

        Entries that hold no resamples, as those of earlier releases do not, give one that is wide enough
        however the two figures are correlated.
        """
        paired = [entry.get("paired", {}).get(self.key) for entry in (old, new)]
        if self.group != "shift" and all(paired) and paired[0]["units"] == paired[1]["units"]:
            before, after = (
                self.value(entry) + np.array([0, *own["errors"]], float)
                for entry, own in zip((old, new), paired, strict=True)
            )
            return paired_interval(before, after, paired[0]["units"])
        before, after = (self.interval(entry) or [-math.inf, math.inf] for entry in (old, new))
        return after[0] - before[1], after[1] - before[0]

    def text(self, entry: Results) -> str:
        return "-" if self.value(entry) is None else self.write(self.value(entry))

    def best(self, methods: dict[str, Results]) -> list[str]:
        """The methods that tie for the best value after rounding."""
        known = {name: entry for name, entry in methods.items() if self.value(entry) is not None}
        if (ideal := self.ideal) is None or not known:
            return []

        def cost(entry: Results) -> float:
            return (
                -math.copysign(1, ideal) * self.value(entry)
                if math.isinf(ideal)
                else abs(self.value(entry) - ideal)
            )

        winner = self.text(min(known.values(), key=cost))
        return [name for name, entry in known.items() if self.text(entry) == winner]

    @property
    def hint(self) -> str:
        hints: dict[float | None, str] = {
            math.inf: "higher is better",
            -math.inf: "lower is better",
            None: "",
        }
        return hints.get(self.ideal, f"best near {self.ideal or 0:.0%}")


ACCURACY = ScoreColumn(
    "test", "accuracy", "Accuracy", "The share of rows whose most likely class is right.", math.inf, percent
)
RMSE = ScoreColumn("test", "rmse", "RMSE", "The root mean squared error of the mean, in the target's units.")
NLL = ScoreColumn(
    "test",
    "nll",
    "NLL",
    "Negative log-likelihood: how surprised the model is by the true answers. It punishes confident mistakes "
    "and needless doubt, so it is the best single figure.",
)
ECE = ScoreColumn(
    "test",
    "ece",
    "ECE",
    "Expected calibration error: the average gap between confidence and accuracy, in 15 bins. 0.02 is two "
    "percentage points. Chance alone keeps it above 0 on a small test set.",
)
COVERAGE = ScoreColumn(
    "test", "coverage_90", "90% coverage", "The share of targets inside their 90% interval.", 0.9, percent
)
AUROC = ScoreColumn(
    "ood",
    "auroc",
    "OOD AUROC",
    "The chance that an out-of-distribution (OOD) row gets a higher uncertainty score than a test row. "
    "0.5 is a coin toss, and 1 is perfect.",
    math.inf,
)
SHIFTED = [
    dataclasses.replace(column, group="shift", title=f"Shifted {title}")
    for column, title in (
        (ACCURACY, "accuracy"),
        (RMSE, "RMSE"),
        (NLL, "NLL"),
        (ECE, "ECE"),
        (COVERAGE, "coverage"),
    )
]
HEADLINE = [
    *(ACCURACY, RMSE, NLL, ECE, COVERAGE),
    ScoreColumn(
        "test", "brier", "Brier", "The squared error of the probabilities, averaged over the classes."
    ),
    ScoreColumn(
        "test",
        "crps",
        "CRPS",
        "Like an absolute error, in the target's units, but of the whole distribution.",
    ),
    ScoreColumn(
        "conformal",
        "coverage",
        "Conformal coverage",
        "The share of targets inside their conformal set or interval.",
        None,
        percent,
    ),
    ScoreColumn(
        "conformal", "size", "Conformal size", "The mean number of classes in a set, or width of an interval."
    ),
    AUROC,
    ScoreColumn(
        "ood", "aupr", "OOD AUPR", "The average precision of flagging those rows by that score.", math.inf
    ),
    *SHIFTED,
]
COST = [
    ScoreColumn(
        None, "parameters", "Parameters", "Learned numbers, with every stored sample.", None, "{:,}".format
    ),
    ScoreColumn(
        None,
        "latency_ms",
        "Latency (ms)",
        "The median time to predict one row from Python.",
        None,
        "{:.1f}".format,
    ),
]
FURTHER = [
    ScoreColumn(
        "test", "mce", "Maximum CE", "The largest gap in any bin of the ECE. A bin of one row can decide it."
    ),
    ScoreColumn("test", "adaptive_ece", "Adaptive ECE", "The ECE over bins that hold equal numbers of rows."),
    ScoreColumn(
        "test",
        "classwise_ece",
        "Class-wise ECE",
        "The ECE of every class's probability, not only the top one's.",
    ),
    ScoreColumn(
        "test",
        "calibration_error",
        "Calibration error",
        "The mean gap between a quantile's level and the share of targets below it.",
    ),
    ScoreColumn(
        "test",
        "sharpness",
        "Sharpness",
        "The typical predicted standard deviation. It should be near the RMSE.",
        None,
    ),
    ScoreColumn(
        "test",
        "human_cross_entropy",
        "Human cross-entropy",
        "The NLL of people's votes, in place of the one true label.",
    ),
    ScoreColumn("test", "aurc", "AURC", "The area under the risk-coverage curve."),
    ScoreColumn(
        "test",
        "disagreement",
        "Disagreement",
        "How often two draws of the model name different classes.",
        None,
        percent,
    ),
    ScoreColumn(
        "test",
        "normalized_disagreement",
        "Disagreement / error",
        "The disagreement divided by the error rate, since weak members disagree anyway.",
        None,
    ),
    ScoreColumn(
        "test", "pairwise_kl", "Pairwise KL", "The mean divergence between two draws' probabilities.", None
    ),
    ScoreColumn(
        "ood",
        "fpr_at_95_tpr",
        "FPR at 95% TPR",
        "The share of test rows flagged in catching 95% of OOD rows.",
        write=percent,
    ),
    *COST,
]


def present(columns: Sequence[ScoreColumn], methods: dict[str, Results]) -> list[ScoreColumn]:
    return [
        column for column in columns if any(column.value(entry) is not None for entry in methods.values())
    ]


def comparison_table(results: Results, width: float = math.inf) -> str:
    """The main figures as aligned plain text. Minor columns are left out until it fits in `width`."""
    columns = present([*HEADLINE, *COST], results["methods"])
    for title in _DISPENSABLE:
        if _aligned(columns, results["methods"]).index("\n") > width:
            columns = [column for column in columns if column.title != title]
    return _aligned(columns, results["methods"])


def _aligned(columns: Sequence[ScoreColumn], methods: dict[str, Results]) -> str:
    lines = [["Method", *(column.title for column in columns)]]
    lines += [[name, *(column.text(entry) for column in columns)] for name, entry in methods.items()]
    first, *widths = (max(map(len, cells)) for cells in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
