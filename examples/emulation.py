"""Replace an epidemic simulator by a GP trained on a few runs, and check its intervals on new runs.

A GP's own intervals rest on its kernel being right. Here they are also widened or narrowed by the GP's errors
on a few held-out runs (split conformal prediction), which makes their coverage hold whatever the kernel.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
from _comparison import FIGURES, new_figure, print_table, save
from scipy.integrate import solve_ivp
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import bayesian_layers as bl

# Daily rates of contact, of becoming infectious and of recovery.
LOW, HIGH = np.array([0.2, 0.1, 0.08]), np.array([0.9, 0.5, 0.2])
LEVEL, HELD_OUT = 0.9, 19


def simulate(rates: np.ndarray) -> float:
    """The percentage of people who have had the disease after 60 days of an SEIR epidemic."""
    contact, onset, recovery = rates

    def change(day: float, shares: np.ndarray) -> list[float]:
        susceptible, exposed, infectious = shares
        new = contact * susceptible * infectious
        return [-new, new - onset * exposed, onset * exposed - recovery * infectious]

    return 100 * (1 - solve_ivp(change, (0, 60), [0.999, 0, 0.001], rtol=1e-6, atol=1e-9).y[0, -1])


def main(seeds: int = 10, runs: int = 60, tests: int = 200, out: Path = FIGURES) -> dict[str, list]:
    errors, coverage, width = defaultdict(list), defaultdict(list), defaultdict(list)
    for seed in range(seeds):
        x = np.random.default_rng(seed).uniform(LOW, HIGH, (runs + tests, 3))
        y = np.array([simulate(rates) for rates in x])
        train, held_out, test = np.split(np.arange(len(y)), [runs - HELD_OUT, runs])

        model = bl.gp.regression(x[train], y[train], kernel="matern52")
        bl.calibration.fit_conformal(model, x[held_out], y[held_out], level=LEVEL)
        mean, lower, upper = map(model.predict(x, verbose=0).get, ("mean", "lower", "upper"))
        mean, reach = mean[:, 0], (upper - lower)[:, 0] / 2
        intervals = {"GP": model.predictive(x).interval(LEVEL), "GP, conformal": (lower, upper)}
        for name, bounds in intervals.items():
            lower, upper = np.squeeze(bounds)
            coverage[name].append(np.mean(((lower <= y) & (y <= upper))[test]))
            width[name].append(np.mean((upper - lower)[test]))

        cubic = make_pipeline(PolynomialFeatures(3), LinearRegression()).fit(x[:runs], y[:runs])
        for name, guess in {"GP": mean, "cubic response surface": cubic.predict(x)}.items():
            errors[name].append(np.sqrt(np.mean((guess - y)[test] ** 2)))

    print_table(f"Error on new runs (RMSE, in percentage points), from {runs} runs", errors, 2)
    print_table(f"Coverage of the {LEVEL:.0%} intervals", coverage, 2)
    print_table("Their mean width", width, 2)
    figure, axis = new_figure()
    axis.errorbar(y[test], (mean - y)[test], reach[test], fmt=".", elinewidth=0.5)
    axis.axhline(0, color="black")
    axis.set(xlabel="Simulated share infected (%)", ylabel="Emulator's error, with its 90% interval")
    save(figure, out / "emulation.png")
    return errors


if __name__ == "__main__":
    main()
