"""The sentences that open the report and end a run. Each states only what the figures show."""

from pathlib import Path

import scipy.stats

from bayesian_layers.evaluation.paired import FEWEST_UNITS
from bayesian_layers.experiments.report.comparison import (
    ACCURACY,
    AUROC,
    COVERAGE,
    ECE,
    NLL,
    PLAIN,
    RMSE,
    SHIFTED,
    Results,
)
from bayesian_layers.experiments.report.served import served_findings

_WIDEST = 0.1  # A share whose interval is wider than this cannot be said to match another.
_MOST_SENTENCES = 3
_UNDER_SHIFT = {column.key: column for column in SHIFTED}


def findings(results: Results) -> list[str]:
    """Two or three sentences: on unfamiliar inputs and shifted ones, if any, then on the test rows."""
    methods, data = results["methods"], results["data"]
    ranked = {name: entry for name, entry in methods.items() if NLL.value(entry) is not None}
    leader = min(ranked or methods, key=lambda name: NLL.value(methods[name]) or 0)
    sentences = []
    if with_ood := {name: entry for name, entry in methods.items() if "ood" in entry}:
        sentences.append(_unfamiliar(with_ood, ood_sources(results), data["rows"]))
    if with_shift := {name: entry for name, entry in methods.items() if "shift" in entry}:
        sentences.append(_shifted(with_shift, data["task"]))
    if ranked:
        sentences.append(_verdict(ranked, leader, data["rows"]["test"]))
    else:
        sentences.append(f"The NLL of {leader} is infinite: it ruled out a test row's true answer.")
    entry = methods[leader]
    sentences.append(_classes(entry) if data["task"] == "classification" else _intervals(entry, data))
    return sentences[:_MOST_SENTENCES] + served_findings(leader, entry)


def ood_sources(results: Results) -> str:
    return ", ".join(Path(source).name for source in results["config"].get("ood", ()))


def shifted_rows(shift: Results) -> str:
    """What the rows of an entry's `shift` are."""
    return {"column": "the held-out rows", "rotation": "rotated images"}.get(
        shift["source"], "corrupted images"
    )


def _unfamiliar(methods: dict[str, Results], sources: str, rows: dict[str, int]) -> str:
    job = "at noticing unfamiliar inputs" + f" ({sources})" * bool(sources)
    auroc = {name: AUROC.value(entry) for name, entry in methods.items()}
    ranked = sorted(auroc, key=lambda name: -auroc[name])
    fewest = min(rows["test"], rows.get("ood", rows["test"]))
    if PLAIN not in methods or len(methods) == 1 or fewest < FEWEST_UNITS:
        figures = _listed([f"{auroc[name]:.3f} for {name}" for name in ranked])
        doubt = f"; {fewest} rows are too few to rely on it" * (fewest < FEWEST_UNITS)
        return f"The AUROC {job} is {figures}, where 0.5 is a coin toss and 1 is perfect{doubt}."
    others = [name for name in ranked if name != PLAIN]
    winners = [name for name in others if AUROC.difference(methods[PLAIN], methods[name])[0] > 0]
    who = f"{_listed(winners) if winners else 'No method'} {'beat' if len(winners) > 1 else 'beats'}"
    figures = _listed([f"{auroc[name]:.3f} for {name}" for name in others])
    return (
        f"{who} the plain network {job}, by more than the luck of these rows: the AUROC is {figures}, "
        f"against {auroc[PLAIN]:.3f} for {PLAIN}."
    )


def _shifted(methods: dict[str, Results], task: str) -> str:
    """Of the plain network, or else of the method that does best under shift."""
    name = PLAIN if PLAIN in methods else _UNDER_SHIFT[NLL.key].best(methods)[0]
    entry = methods[name]
    start = f"On {shifted_rows(entry['shift'])} {'the plain network' if name == PLAIN else name}'s"
    if task != "classification":
        return (
            f"{start} RMSE goes from {RMSE.text(entry)} to {_UNDER_SHIFT[RMSE.key].text(entry)}, and its 90% "
            f"intervals hold {_UNDER_SHIFT[COVERAGE.key].text(entry)} of the targets."
        )
    accuracy, ece = _UNDER_SHIFT[ACCURACY.key], _UNDER_SHIFT[ECE.key]
    sentence = (
        f"{start} accuracy goes from {ACCURACY.value(entry):.0%} to {accuracy.value(entry):.0%}, and its "
        f"confidence is off by {100 * ece.value(entry):.0f} points (ECE)"
    )
    if name in (best := ece.best(methods)):
        return sentence + ("; no method does better." if len(methods) > 1 else ".")
    doubt = "" if ece.difference(entry, methods[best[0]])[1] < 0 else ", which may be chance"
    return f"{sentence}; {best[0]} does best, at {100 * ece.value(methods[best[0]]):.0f} points{doubt}."


def _verdict(methods: dict[str, Results], leader: str, rows: int) -> str:
    start, entry = f"On the {rows:,} test rows, {leader}", methods[leader]
    if len(methods) == 1:
        doubt = "; those are too few rows to rely on it" * (rows < FEWEST_UNITS)
        return f"{start} has an NLL of {NLL.text(entry)}{doubt}."
    start += f" gives the true answers the most probability (NLL {NLL.text(entry)})"
    if (units := entry.get("paired", {}).get("nll", {}).get("units", rows)) < FEWEST_UNITS:
        few = "those are" if units == rows else f"they count as {units:.0f} independent ones, which are"
        return f"{start}, but {few} too few rows to rank the methods."
    close = [name for name in methods if name != leader and NLL.difference(methods[name], entry)[1] >= 0]
    if not close:
        return f"{start}, and its lead over every other method is more than the luck of these rows."
    return f"{start}, but its lead over {_listed(close)} may be chance."


def _classes(entry: Results) -> str:
    bins = entry["curves"]["reliability"]
    stated = sum(c * n for c, n in zip(bins["confidence"], bins["rows"], strict=True)) / sum(bins["rows"])
    low, high = _share(entry, "accuracy", round(sum(bins["rows"])))
    reading = "overconfident" if stated > high else "underconfident" if stated < low else None
    reading = reading or ("too few rows to tell if those match" if high - low > _WIDEST else "a close match")
    return f"It is right {ACCURACY.text(entry)} of the time and on average {stated:.2%} sure: {reading}."


def _share(entry: Results, name: str, rows: int) -> tuple[float, float]:
    """A proportion's 95% interval. On few rows the bootstrap's is too narrow, so it holds Wilson's too."""
    low, high = entry["test"]["intervals"][name]
    wilson = scipy.stats.binomtest(round(entry["test"][name] * rows), rows).proportion_ci(method="wilson")
    return min(low, wilson.low), max(high, wilson.high)


def _intervals(entry: Results, data: Results) -> str:
    (low, high), target = _share(entry, "coverage_90", data["rows"]["test"]), data["target"]
    reading = "they are too narrow" if high < 0.9 else "they are too wide" if low > 0.9 else None
    if reading is None:
        reading = "too few rows to tell if they hold" if high - low > _WIDEST else "that is within chance of"
        reading += " 90%"
    return (
        f"Its typical error in {target!r} is {RMSE.text(entry)}, and its 90% intervals hold "
        f"{COVERAGE.text(entry)} of the targets: {reading}."
    )


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
