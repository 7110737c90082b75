"""The order of a run: train, save, export and score each method, then report. Finished steps are skipped."""

import contextlib
import os
import zlib

from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.data import DataError, Problem, Schema, load_problem
from bayesian_layers.experiments.data.schema import FILE_NAME
from bayesian_layers.experiments.devices.startup import import_tensorflow_quietly, speed_up_convolutions
from bayesian_layers.experiments.running import damage, folder
from bayesian_layers.recipes.methods import RECIPES


def run(settings: Settings, *, scores_only: bool = False, demo: bool = False) -> None:
    """Does what `bayesian-layers run` does. The flags and the data are checked before any training.

    Args:
        scores_only: leaves out the exports and the report.
        demo: also scores the digits' models on letters and on rotated digits.
    """
    _check_method_names(settings)
    sources = (*settings.data, *settings.validation, *settings.test, *settings.ood)
    # A bad file is reported without the wait for TensorFlow. TFDS needs it, and must follow the strategy.
    loaded = _load(settings) if all(map(os.path.isfile, sources)) else None
    if settings.architecture in ("lenet", "wrn") or settings.names_backbone:
        speed_up_convolutions()
    import_tensorflow_quietly()
    from bayesian_layers.experiments.devices.strategies import is_chief, make_strategy, require_agreement
    from bayesian_layers.experiments.running.demo import with_demo_inputs
    from bayesian_layers.experiments.running.jobs import make_jobs
    from bayesian_layers.experiments.running.results import report, write_results
    from bayesian_layers.experiments.running.steps import export_and_score, train_and_save
    from bayesian_layers.recipes.training.progress import status

    strategy = make_strategy(settings.strategy, replicas=settings.replicas, tpu=settings.tpu)
    loaded = loaded or _load(settings)
    if demo:
        settings, loaded = with_demo_inputs(settings, loaded)
    jobs = make_jobs(settings, loaded, strategy)
    problem, chief = jobs[0].problem, is_chief(strategy)
    with folder.claimed(settings, problem.fingerprint) if chief else contextlib.nullcontext():
        damage.refuse_damaged(settings.folder, [n for n in RECIPES.names() if n not in settings.method])
        pending = [job.method for job in jobs if not damage.is_trained(job.folder)]
        view = repr((problem.fingerprint, settings.identity, pending))
        require_agreement(
            strategy, zlib.crc32(view.encode()), "the data, the settings or the methods still to train"
        )
        if chief:
            print(*problem.notes, f"Writing to {settings.folder}", sep="\n", flush=True)
            for job in jobs:
                damage.repair(job.folder, problem.schema)
        problem.prepare()
        for job in jobs:
            if job.method in pending:
                train_and_save(job)
            elif chief:
                print(f"{job.method}  is already trained", flush=True)
            if chief:
                with status(f"{job.method}  is being scored"):
                    export_and_score(job, exports=not scores_only)
                results = write_results(settings, problem)
        if chief and not scores_only:
            report(settings, loaded, results)
        # A worker that left early would bring the chief down.
        require_agreement(strategy, 0, "the end of the run")


def _load(settings: Settings) -> Problem:
    """Reads the data. A run that an earlier version began goes on with the columns that it chose then."""

    def backbone_size() -> tuple[int, int]:
        from bayesian_layers.experiments.training.frozen_backbone import backbone_for  # Loads TensorFlow.

        return backbone_for(settings, "image").size

    reading = dict(settings.reading)
    if settings.names_backbone:
        reading["backbone_size"] = backbone_size
    problem = load_problem(settings.data, **reading)
    before = folder.stored_fingerprint(settings.folder)
    stored = next(settings.folder.glob(f"*/{FILE_NAME}"), None)
    if stored and before not in (None, problem.fingerprint):
        with contextlib.suppress(DataError):  # It is other data, which `folder.claimed` will say.
            schema = Schema.load(stored.parent)
            if schema.columns and not schema.header:  # Only the first release stored no header.
                return load_problem(settings.data, schema=schema, **reading)
    return problem


def _check_method_names(settings: Settings) -> None:
    known = RECIPES.names()
    if not settings.method or not set(settings.method) <= set(known):
        unknown = ", ".join(repr(name) for name in settings.method if name not in known) or "nothing"
        raise RunError(f"Expected --method to list some of {', '.join(known)}; got {unknown}.")
