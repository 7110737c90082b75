"""Times this package beside its peers: `compare.py PEERS_PYTHON [GROUP...]`.

Each library runs in its own process. Every variant is warmed and tried; then the fastest of each side are
timed in turns. Each group of cases has its own result file; with no group named, all are run.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from _results import markdown, write_result

ROUNDS = 7


@dataclasses.dataclass
class Case:
    """`rivals` change the work for each side that it is set against: peers, plain Keras, or ourselves."""

    title: str
    work: dict[str, Any]
    rivals: dict[str, dict[str, Any]] = dataclasses.field(default_factory=lambda: {"best peer": {}})
    tolerance: float = 0.05  # For the check that the best peer computes the same thing.


_PLAIN = {"plain Keras": {"method": "plain"}}
_BOTH = {"best peer": {}} | _PLAIN
GROUPS = {
    "draws": [
        *(
            Case(f"32 draws, batch 128, MLP, {m}", {"name": "mlp", "method": m, "rows": 128}, tolerance=0.25)
            for m in ("dropout", "mean-field", "rank-1")
        ),
        Case(
            "32 draws, batch 1, exported MLP, mean-field",
            {"name": "mlp", "method": "mean-field", "rows": 1, "exported": True},
            tolerance=0.5,  # Two estimates from 32 draws of one row.
        ),
    ],
    "heads": [
        Case(f"32 draws, batch 128, WRN, {m}", {"name": "wrn", "method": m, "rows": 128}, _PLAIN)
        for m in ("random head", "gp")
    ],
    "dense": [
        *(
            Case(f"Training step, MLP, {m}", {"name": "mlp", "method": m, "steps": 50}, _BOTH)
            for m in ("mean-field", "rank-1")
        ),
        Case(
            "Training step, five small MLPs",
            {"name": "small", "method": "plain", "steps": 500, "members": 5},
            {"one member": {"members": 1}},
        ),
    ],
    "convolutions": [
        Case(
            f"Training step, {title}, {m}", {"name": title.lower(), "method": m, "steps": steps}, _BOTH, 0.15
        )
        for title, steps in (("LeNet", 30), ("WRN", 6))
        for m in ("batch-ensemble", "rank-1")
    ],
    "gp": [
        Case(
            "Ten epochs of 20 steps, MLP, gp",
            {"name": "mlp", "method": "gp", "steps": 20, "epochs": 10},
            tolerance=0.1,
        )
    ],
}


class Worker:
    def __init__(self, python: str, script: str, *arguments: str, **environment: str) -> None:
        self._command = [python, str(Path(__file__).with_name(script)), *arguments]
        self._environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"} | environment
        self._process: Any = None

    def ask(self, order: Any) -> Any:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = self._process or subprocess.Popen(self._command, env=self._environment, **pipes)
        print(json.dumps(order), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"{' '.join(self._command)} failed on {order}; its error is above.")
        return json.loads(answer)

    def close(self) -> None:
        if self._process:
            self._process.communicate()


def workers(peers: str, onednn: bool) -> dict[str, list[Worker]]:
    """oneDNN, for all alike, speeds up convolutions."""
    flags = {"TF_ENABLE_ONEDNN_OPTS": str(int(onednn))}
    legacy = Worker(peers, "peers.py", "legacy", TF_USE_LEGACY_KERAS="1", **flags)
    return {
        "ours": [Worker(sys.executable, "ours.py", **flags)],
        "one member": [Worker(sys.executable, "ours.py", **flags)],
        "best peer": [legacy, Worker(peers, "peers.py", "keras3", **flags)],
        "plain Keras": [Worker(peers, "peers.py", "keras3", **flags)],
    }


def measure(case: Case, sides: dict[str, list[Worker]]) -> list[str]:
    best, checks = {}, {}
    for side, changes in ({"ours": {}} | case.rivals).items():
        found = {(w, name): check for w in sides[side] for name, check in w.ask(case.work | changes).items()}
        tried = {key: key[0].ask(key[1]) for key in found}
        close = [key for key in found if tried[key] < 1.5 * min(tried.values())]
        best[side] = min(close, key=lambda key: min(tried[key], *(key[0].ask(key[1]) for _ in range(2))))
        checks[side] = found[best[side]]
    if "best peer" in checks:
        np.testing.assert_allclose(checks["ours"], checks["best peer"], case.tolerance, err_msg=case.title)

    steps = case.work.get("steps", 1) * case.work.get("epochs", 1) if "step," in case.title else 1
    times: dict[str, list[float]] = {side: [] for side in best}
    for _ in range(ROUNDS):
        for side, (worker, name) in best.items():
            times[side].append(worker.ask(name) / steps)

    def cell(side: str) -> str:
        low, median, high = (
            f"{value:.3g}" if value < 100 else f"{value:.0f}" for value in statistics.quantiles(times[side])
        )
        return f"{median} ({low}-{high}), {best[side][1]}"

    ours = statistics.median(times["ours"])
    ratios = [
        f"{statistics.median(times[side]) / ours:.2f}x the peer's speed"
        if side == "best peer"
        else f"{ours / statistics.median(times[side]):.2f}x the time of {side}"
        for side in case.rivals
    ]
    return [case.title, cell("ours"), "; ".join(map(cell, case.rivals)), "; ".join(ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of an environment with the other libraries")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}")
    flags = parser.parse_args()
    if unknown := set(flags.groups) - set(GROUPS):
        parser.error(f"Expected groups among {', '.join(GROUPS)}. Received: {', '.join(sorted(unknown))}")
    for group in flags.groups or GROUPS:
        sides = workers(flags.peers, onednn=GROUPS[group][0].work["name"] in ("lenet", "wrn"))
        rows = [measure(case, sides) for case in GROUPS[group]]
        for worker in (worker for side in sides.values() for worker in side):
            worker.close()
        table = markdown(["Work", "Ours, ms", "Compared with, ms", "Ratio"], rows)
        write_result(f"speed_{group}", table, "PEERS_PYTHON", group)


if __name__ == "__main__":
    main()
