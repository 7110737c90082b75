"""The estimator for classes."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from bayesian_layers import likelihoods
from bayesian_layers.estimators.base import TableEstimator
from bayesian_layers.model.named_outputs import chosen_classes, guarantee_of


class BayesianClassifier(ClassifierMixin, TableEstimator):
    """Predicts a class from a raw table, with calibrated probabilities.

    ```python
    classifier = bl.estimators.BayesianClassifier(random_state=0).fit(frame, labels)
    probabilities = classifier.predict_proba(new)
    uncertainty = classifier.predictive(new).mutual_information
    ```

    Args:
        method: `"auto"`, or another of the command's methods, such as `"tabm"`, `"ensemble"` or `"sngp"`.
        groups: the column that identifies repeated people or things, of which validation then holds out whole
            ones. By default it is looked for; False turns that off.
        time: the column of dates or numbers by which validation holds out the latest rows. By default a date
            is looked for; False turns that off.
        likelihood: a likelihood for classes, by name or as an object. By default `"categorical"`.
            `"bernoulli"` is refused, since even two classes get an output each.
        ensemble_size: the number of members, for `tabm`, `ensemble`, `batch-ensemble` and `rank1`.
        epochs: the number of passes over the rows. By default it is chosen from their number.
        batch_size: the rows in each training step. By default it is chosen from their number.
        learning_rate: by default it is chosen from the number of rows.
        random_state: fixes the validation rows, the initial weights and the order of the rows.
        verbose: whether to print progress and what was chosen. By default, only for a fit of over 20 seconds.

    Attributes:
        classes_: the sorted labels.
        model_: the `BayesianModel`, with the encoding inside. It takes what `model_inputs` returns.
        notes_: sentences on how the columns were read, and on each choice that was made for you.
    """

    def _encode_targets(self, y: Any) -> tuple[np.ndarray, list[str]]:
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
        return numbers, list(map(str, self.classes_))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns each class's probability, `[rows, classes]`, in the order of `classes_`.

        Args:
            X: new rows, with the columns of the training table.
        """
        return self._summary(self.model_inputs(X))["mean"]

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's most probable class, or under `bl.decisions.LeastCost` its cheapest.

        The first columns of the costs stand for `classes_`. A row that gets a further action, such as asking
        a person, gets None.

        Args:
            X: new rows, with the columns of the training table.
        """
        summary = self._summary(self.model_inputs(X))
        chosen = chosen_classes(self.model_, summary).numpy()
        labels = self.classes_[chosen]
        return np.where(chosen < 0, None, labels) if (chosen < 0).any() else labels  # type: ignore[call-overload]

    def predict_set(self, X: Any) -> np.ndarray:
        """Returns whether each class is in the row's set, `[rows, classes]`. Call `calibrate` first.

        Args:
            X: new rows, with the columns of the training table.
        """
        x = self.model_inputs(X)
        if guarantee_of(self.model_) is None:
            raise ValueError("Expected a guarantee, which makes the sets. Call `calibrate(X, y)` first.")
        return self._summary(x)["prediction_set"]
