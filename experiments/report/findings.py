"""The plain sentences that open the report. Each states only what the figures show."""

from bayesian_layers.experiments.report.comparison import (
    ACCURACY,
    AUROC,
    COVERAGE,
    NLL,
    RMSE,
    SHIFTED,
    Results,
)


def findings(results: Results) -> list[str]:
    """The verdict, then what the leading method's figures mean."""
    methods, data = results["methods"], results["data"]
    leader = min(methods, key=lambda name: NLL.value(methods[name]))
    entry = methods[leader]
    verdict = f"On {data['rows']['test']:,} test rows, {leader} "
    if len(methods) == 1:
        verdict += f"has an NLL of {NLL.text(entry)}."
    else:
        verdict += f"gives the true answers the most probability (NLL {NLL.text(entry)})"
        reach = entry["test"]["intervals"]["nll"][1]
        close = [
            name
            for name, other in methods.items()
            if name != leader and other["test"]["intervals"]["nll"][0] <= reach
        ]
        verdict += (
            f", but its interval overlaps with {_listed(close)}, so the lead may be chance."
            if close
            else ", and its interval is clear of every other method's."
        )
    sentences = [
        verdict,
        _classes(entry) if data["task"] == "classification" else _intervals(entry, data),
    ]
    if "ood" in entry:
        best = AUROC.best(methods)[0]
        sentences.append(
            f"Given one out-of-distribution row and one test row, it is less sure of the first "
            f"{AUROC.value(entry):.1%} of the time"
            + ("." if best == leader else f"; {best} does best, at {AUROC.value(methods[best]):.1%}.")
        )
    if "shift" in entry:
        column, name = (SHIFTED[0], "accuracy") if data["task"] == "classification" else (SHIFTED[1], "RMSE")
        sentences.append(f"Under shift its {name} is {column.text(entry)}.")
    return sentences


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
        f"Its typical error in \u201c{target}\u201d is {RMSE.text(entry)}, and its 90% intervals hold "
        f"{COVERAGE.text(entry)} of the targets: {reading}."
    )


def _listed(names: list[str]) -> str:
    return f"that of {names[0]}" if len(names) == 1 else f"those of {', '.join(names[:-1])} and {names[-1]}"
