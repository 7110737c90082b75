"""The `bayesian-layers` command. Each part imports only those listed below it.

| Part | Job |
|---|---|
| `cli/` | Reads the flags and starts a subcommand |
| `reproduce/` | Turns a published experiment into runs, and compares their figures |
| `running/` | Trains, saves, exports and scores each method in the `--out` folder |
| `methods/`, `scoring/`, `report/` | The recipe of each `--method`; a trained model's figures; the report |
| `job.py` | The object that a recipe is given |
| `training/` | Plans, batches, optimisers, checkpoints and the call of `fit` |
| `data/`, `devices/` | Reads files; starts TensorFlow, sets up a strategy and checks a device |
| `config.py` | The settings of a run |
"""
