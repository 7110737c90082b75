"""The sentences that open the report and end a run. Each states only what the figures show."""

from pathlib import Path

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

_MARGIN = 0.02  # The least gain in AUROC that counts as beating the plain network.
_MOST_SENTENCES = 3
_UNDER_SHIFT = {column.key: column for column in SHIFTED}


def findings(results: Results) -> list[str]:
    """Two or three sentences: on unfamiliar inputs and shifted ones, if any, then on the test rows."""
    methods, data = results["methods"], results["data"]
    leader = min(methods, key=lambda name: NLL.value(methods[name]))
    sentences = []
    if with_ood := {name: entry for name, entry in methods.items() if "ood" in entry}:
        sentences.append(_unfamiliar(with_ood, ood_sources(results)))
    if with_shift := {name: entry for name, entry in methods.items() if "shift" in entry}:
        sentences.append(_shifted(with_shift, data["task"]))
    sentences.append(_verdict(methods, leader, data["rows"]["test"]))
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


def _unfamiliar(methods: dict[str, Results], sources: str) -> str:
    job = "at noticing unfamiliar inputs" + f" ({sources})" * bool(sources)
    auroc = {name: AUROC.value(entry) for name, entry in methods.items()}
    ranked = sorted(auroc, key=lambda name: -auroc[name])
    if PLAIN not in methods or len(methods) == 1:
        figures = _listed([f"{auroc[name]:.3f} for {name}" for name in ranked])
        return f"The AUROC {job} is {figures}, where 0.5 is a coin toss and 1 is perfect."
    winners = [name for name in ranked if auroc[name] - auroc[PLAIN] >= _MARGIN]
    who = f"{_listed(winners) if winners else 'No method'} {'beat' if len(winners) > 1 else 'beats'}"
    figures = _listed([f"{auroc[name]:.3f} for {name}" for name in ranked if name != PLAIN])
    reach = methods[PLAIN]["ood"]["intervals"]["auroc"][1]
    close = [name for name in winners if methods[name]["ood"]["intervals"]["auroc"][0] <= reach]
    doubt = f"; the lead of {_listed(close)} may be chance" if close else ""
    return (
        f"{who} the plain network by {_MARGIN} or more {job}: the AUROC is {figures}, "
        f"against {auroc[PLAIN]:.3f} for {PLAIN}{doubt}."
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
    return f"{sentence}; {best[0]} does best, at {100 * ece.value(methods[best[0]]):.0f} points."


def _verdict(methods: dict[str, Results], leader: str, rows: int) -> str:
    start, entry = f"On the {rows:,} test rows, {leader}", methods[leader]
    if len(methods) == 1:
        return f"{start} has an NLL of {NLL.text(entry)}."
    reach = entry["test"]["intervals"]["nll"][1]
    close = [
        name
        for name, other in methods.items()
        if name != leader and other["test"]["intervals"]["nll"][0] <= reach
    ]
    start += f" gives the true answers the most probability (NLL {NLL.text(entry)})"
    if not close:
        return f"{start}, and its interval is clear of every other method's."
    theirs = "that" if len(close) == 1 else "those"
    return f"{start}, but its interval overlaps with {theirs} of {_listed(close)}, so the lead may be chance."


def _classes(entry: Results) -> str:
    bins = entry["curves"]["reliability"]
    stated = sum(c * n for c, n in zip(bins["confidence"], bins["rows"], strict=True)) / sum(bins["rows"])
    low, high = _share(entry, "accuracy", sum(bins["rows"]))
    reading = "overconfident" if stated > high else "underconfident" if stated < low else "a close match"
    return f"It is right {ACCURACY.text(entry)} of the time and on average {stated:.2%} sure: {reading}."


def _share(entry: Results, name: str, rows: int) -> tuple[float, float]:
    """A proportion's 95% interval. At 0 or 1 the bootstrap's has no width, so the rule of three is used."""
    low, high = entry["test"]["intervals"][name]
    return min(low, 1 - 3 / rows), max(high, 3 / rows)


def _intervals(entry: Results, data: Results) -> str:
    (low, high), target = _share(entry, "coverage_90", data["rows"]["test"]), data["target"]
    reading = (
        "they are too narrow"
        if high < 0.9
        else "they are too wide"
        if low > 0.9
        else "that is within chance of 90%"
    )
    return (
        f"Its typical error in {target!r} is {RMSE.text(entry)}, and its 90% intervals hold "
        f"{COVERAGE.text(entry)} of the targets: {reading}."
    )


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
