"""The findings on what is served: how often its flag is raised, and how it compares with the last version."""

from scipy.stats import binomtest

from bayesian_layers.experiments.report.comparison import Results


def served_findings(name: str, entry: Results) -> list[str]:
    sentences = [_flag(name, entry["flagged"])] if "rate" in entry.get("flagged", {}) else []
    return sentences + ([_version(name, entry["last_version"])] if "last_version" in entry else [])


def _flag(name: str, flagged: Results) -> str:
    rows = flagged["rows"]
    low, high = binomtest(round(flagged["test"] * rows), rows).proportion_ci()
    how = "in cross-validation" if flagged["cross_validated"] else "in the test"
    caught = f", and {flagged['ood']:.0%} of the unfamiliar ones" if "ood" in flagged else ""
    return (
        f"{name} is set for {100 * flagged['rate']:.2g}% false alarms, or ordinary inputs flagged as is_ood. "
        f"It flagged {flagged['test']:.1%} of the {rows:,} {how} (95% interval: {low:.0%} to {high:.0%})"
        f"{caught}."
    )


def _version(name: str, last: Results) -> str:
    nll, accuracy = last["nll"], last["accuracy"]
    low, high = nll["interval"]
    verdict = "better" if high < 0 else "worse" if low > 0 else "too small a change to tell on these rows"
    return (
        f"Compared with version {last['version']}, on the {last['rows']:,} rows that both held out, {name}'s "
        f"accuracy goes from {accuracy['old']:.1%} to {accuracy['new']:.1%}, and its NLL from "
        f"{nll['old']:.3f} to {nll['new']:.3f} (95% interval of the change: {low:+.3f} to {high:+.3f}): "
        f"{verdict}."
    )
