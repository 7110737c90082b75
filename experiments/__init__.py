"""The `bayesian-layers` command. Each part imports only those listed below it.

| Part | Job |
|---|---|
| `cli/` | Reads the flags and starts a subcommand |
| `reproduce/` | Turns a published experiment into runs, and compares their figures |
| `running/` | Trains, saves, exports and scores each method in the `--out` folder |
| `scoring/`, `report/` | A trained model's figures; the report |
| `training/` | Checkpoints, published plans and text models, for the recipes in `bayesian_layers/recipes/` |
| `data/`, `devices/` | Reads files; starts TensorFlow, sets up a strategy and checks a device |
| `config.py` | The settings of a run |
"""
