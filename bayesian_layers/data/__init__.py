"""Files, frames and arrays → one `Dataset`: its columns, its rows, and which of them are held out.

Reading imports no TensorFlow. Each part imports only those listed below it.

| Part | Job |
|---|---|
| `from_files.py`, `from_frame.py` | The two ways in: the command's and the estimators' |
| `files/`, `targets.py` | A reader for each kind of file; the task, the classes and `y` |
| `dataset.py`, `statistics.py` | The `Dataset`, and the constants of its preprocessing |
| `split.py`, `splitters.py`, `copies.py` | Hold rows out, and keep a row's copies together |
| `roles.py` | Finds the columns of groups, time and exposure |
| `notes.py`, `rounding.py` | Keep single cells out of a model's notes and constants |
| `schema.py`, `rows.py` | What the inputs and targets mean; the rows themselves |
| `columns/` | Reads a table's columns as numbers, dates or categories |
"""

from bayesian_layers.data.dataset import Dataset
from bayesian_layers.data.errors import DataError
from bayesian_layers.data.from_files import read_files, read_test_rows
from bayesian_layers.data.from_frame import read_frame
from bayesian_layers.data.rows import ArrayRows, Rows
from bayesian_layers.data.schema import Schema

__all__ = [
    "ArrayRows",
    "DataError",
    "Dataset",
    "Rows",
    "Schema",
    "read_files",
    "read_frame",
    "read_test_rows",
]
