"""Data → a trained model, by a named method. The estimators and the command both train through here.

Each part imports only those listed below it.

| Part | Job |
|---|---|
| `suitability.py` | Refuses a method that does not suit the data or the options |
| `methods/` | The recipe of each method |
| `job.py` | The object that a recipe is given |
| `training/` | Plans, batches, optimisers, early stopping and the call of `fit` |
| `options.py`, `data.py`, `splits.py` | The user's choices, and the rows |
"""
