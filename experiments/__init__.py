"""The `bayesian-layers` command. Each part imports only those listed below it.

| Part | Job |
|---|---|
| `cli/` | Reads the flags and starts a subcommand |
| `reproduce/` | Turns a published experiment into runs, and compares their figures |
| `running/` | Calls `read_files` and `train`; saves, exports and scores each method in the `--out` folder |
| `scoring/`, `report/` | A trained model's figures; the report |
| `devices/` | Starts TensorFlow, sets up a strategy and checks a device |
| `config.py`, `provenance.py` | The settings of a run; the machine that a figure was measured on |
"""
