"""The page of `bayesian-layers monitor`. It opens with whether to act."""

import os
from collections.abc import Sequence

import matplotlib
import tensorflow as tf
from matplotlib.figure import Figure

from bayesian_layers.data.errors import listed
from bayesian_layers.experiments.report.page import write_page
from bayesian_layers.experiments.report.pictures import STYLE, data_uri
from bayesian_layers.monitoring import Check, Monitor
from bayesian_layers.monitoring.check import TITLES, written

Checks = Sequence[tuple[str, Check]]

_MARK = '<meta name="generator" content="bayesian-layers monitor">'
_REASONS_SHOWN = 12


def is_monitor_page(path: str) -> bool:
    if tf.io.gfile.isdir(path):
        return False
    with tf.io.gfile.GFile(path, "rb") as file:
        return _MARK.encode() in file.read(1000)


def verdict(checks: Checks) -> tuple[str, str]:
    """Whether to act, and how."""
    last, raised = checks[-1][1], [name for name, check in checks if check.alarms]

    def since(alarm: str) -> str:
        quiet = [place for place, (_, check) in enumerate(checks) if alarm not in check.alarms]
        return checks[max(quiet, default=-1) + 1][0]

    if "errors" in last.alarms:
        return (
            f"Act now: the model's errors have grown, since {since('errors')}.",
            "If the inputs or the labels are faulty, mend them. If not, update the model on recent rows.",
        )
    if "inputs" in last.alarms:
        moved = (
            f"{listed(last.columns, 3)} {'are' if last.columns[1:] else 'is'}" if last.columns else "they are"
        )
        advice = (
            "The labels show no clear rise in errors so far."
            if last.measured
            else "Then label some recent rows."
        )
        return (
            f"Act: the inputs have moved, since {since('inputs')}.",
            f"Check how {moved} recorded and read. {advice}",
        )
    if raised:
        return (
            f"Look back: an alarm stood at {raised[-1]}, and has ended since.",
            "The latest rows are like the reference again. Answers that were given meanwhile may be poor.",
        )
    if any(check.measured for _, check in checks):
        return "No need to act.", "No clear change has been found in the inputs, or in the model's errors."
    return (
        "No need to act.",
        "No clear change has been found in the inputs. These files have no labels, so a change in what the "
        "right answers are would not show.",
    )


def write_monitor_page(
    path: str | os.PathLike[str], title: str, monitor: Monitor, checks: Checks, false_alarm_rate: float
) -> None:
    measured = [name for name in monitor.reference if any(name in check.measured for _, check in checks)]
    with matplotlib.rc_context(STYLE):
        picture = data_uri(monitor.plot(Figure((6.4, 5.6 if measured else 3.9), layout="constrained")))
    explained = next(((name, check) for name, check in reversed(checks) if check.alarms), None)
    write_page(
        "monitor.html",
        path,
        title=title,
        verdict=verdict(checks),
        is_alarmed=bool(checks[-1][1].alarms),
        checks=checks,
        explained=explained,
        most_reasons=_REASONS_SHOWN,
        estimated=next(iter(checks[0][1].estimated)),
        measured=measured,
        reference=monitor.reference,
        titles=TITLES,
        written=written,
        picture=picture,
        rate=false_alarm_rate,
    )
