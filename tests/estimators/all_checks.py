"""All of scikit-learn's estimator checks, at the defaults: `python -m tests.estimators.all_checks`.

Each check fits anew, so they take too long for the suite, which runs a few of them.
"""

import sys

from sklearn.utils.estimator_checks import check_estimator

import bayesian_layers as bl


def report(*, estimator, check_name, status, exception, **_):
    print(type(estimator).__name__, check_name, status, str(exception or "")[:500], flush=True)


if __name__ == "__main__":
    kinds = [
        getattr(bl.estimators, name) for name in sys.argv[1:] or ("BayesianRegressor", "BayesianClassifier")
    ]
    results = [one for kind in kinds for one in check_estimator(kind(), on_fail=None, callback=report)]
    sys.exit(any(one["status"] == "failed" for one in results))
