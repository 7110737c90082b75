"""The estimator for classes."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from bayesian_layers import likelihoods
from bayesian_layers.estimators.base import TableEstimator


class BayesianClassifier(ClassifierMixin, TableEstimator):
    """Predicts a class from a raw table, with calibrated probabilities.

    ```python
    classifier = bl.estimators.BayesianClassifier(random_state=0).fit(frame, labels)
    probabilities = classifier.predict_proba(new)
    ```

    The arguments and attributes are those of `TableEstimator`, and `classes_` holds the sorted labels.
    """

    _task = "classification"

    def _encode_targets(self, y: Any) -> np.ndarray:
        if isinstance(likelihoods.get(self.likelihood or "categorical"), likelihoods.Bernoulli):
            raise ValueError(
                "The classifier gives each class an output, even of two. Leave out `likelihood`."
            )
        y = column_or_1d(y, warn=True)
        if (missing := pd.isna(y)).any():
            raise ValueError(f"Input y contains NaN or a gap, in {missing.sum()} rows. Drop those rows.")
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"Expected at least two classes in y; got one class, {self.classes_[0]}.")
        return numbers.astype(np.int32)

    def _count_outputs(self, y: np.ndarray) -> int:
        return len(self.classes_)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, `[rows, classes]`, in the order of `classes_`."""
        return self._summary(X)["mean"]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        chosen = self.predict_proba(X).argmax(1)
        return self.classes_[chosen]
