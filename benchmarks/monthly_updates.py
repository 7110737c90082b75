"""Hotel rates, month by month: `partial_fit` against training again on all rows, and against no update."""

import copy
import time
from pathlib import Path

import numpy as np
import pandas as pd
from _results import formatted, run, write_result

import bayesian_layers as bl

FIRST_MONTHS, UPDATES = 3, 3


def figures(regressor: bl.estimators.BayesianRegressor, x: pd.DataFrame, y: pd.Series) -> dict[str, float]:
    predictive, crps = regressor.predictive(x), bl.metrics.ContinuousRankedProbabilityScore()
    crps.update_state(y.to_numpy(np.float32)[:, None], predictive)
    covered = np.abs(predictive.cdf(y) - 0.5) <= 0.45
    return {"CRPS": float(crps.result()), "90% coverage": float(np.mean(covered))}


def main(data: Path, out: Path) -> None:
    frame = pd.read_csv(data / "tables/hotel_rates.csv", parse_dates=["arrival_date"])
    x, y = frame.iloc[:, :-1], frame.iloc[:, -1]
    month = frame.arrival_date.dt.to_period("M").rank(method="dense")

    def fitted(months: int) -> bl.estimators.BayesianRegressor:
        return bl.estimators.BayesianRegressor(random_state=0).fit(x[month <= months], y[month <= months])

    never = fitted(FIRST_MONTHS)
    updated, found = copy.deepcopy(never), []
    for now in range(FIRST_MONTHS + 1, FIRST_MONTHS + 1 + UPDATES):
        start = time.process_time()
        updated.partial_fit(x[month == now], y[month == now])
        middle, again = time.process_time(), fitted(now)
        seconds = (0.0, middle - start, time.process_time() - middle)
        ways = {"never updated": never, "`partial_fit`": updated, "trained again": again}
        for (name, regressor), spent in zip(ways.items(), seconds, strict=True):
            scores = figures(regressor, x[month == now + 1], y[month == now + 1])
            found.append({"way": name, **scores, "CPU seconds a month": spent})
            print(now, found[-1], flush=True)
    means = pd.DataFrame(found).groupby("way", sort=False).mean().to_dict("index")
    title = f"The next month, after each of {UPDATES} updates"
    formats = {"CRPS": ".2f", "90% coverage": ".0%", "CPU seconds a month": ".0f"}
    write_result("monthly-updates", formatted(title, means, formats), data, out=out)


if __name__ == "__main__":
    run(main, "the folder that holds tables/hotel_rates.csv")
