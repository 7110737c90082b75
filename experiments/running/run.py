"""The order of a run: train, save, export and score each method, then report. Finished steps are skipped."""

import contextlib
import os
import zlib

from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.devices.startup import import_tensorflow_quietly, speed_up_convolutions
from bayesian_layers.experiments.running import damage, folder
from bayesian_layers.experiments.running.loading import for_methods, read_dataset
from bayesian_layers.training.methods import METHODS


def run(settings: Settings, *, scores_only: bool = False, demo: bool = False) -> None:
    """Does what `bayesian-layers run` does. The flags and the data are checked before any training.

    Args:
        scores_only: leaves out the exports and the report.
        demo: also scores the digits' models on letters and on rotated digits.
    """
    _check_method_names(settings)
    sources = (*settings.data, *settings.validation, *settings.test, *settings.ood)
    # A bad file is reported without the wait for TensorFlow. TFDS needs it, and must follow the strategy.
    loaded = read_dataset(settings) if all(map(os.path.isfile, sources)) else None
    if settings.architecture in ("lenet", "wrn") or settings.names_backbone:
        speed_up_convolutions(only_on_intel=settings.names_backbone)  # On an AMD EPYC, a backbone is slower.
    import_tensorflow_quietly()
    from bayesian_layers._progress import progress
    from bayesian_layers.experiments.devices.strategies import is_chief, make_strategy, require_agreement
    from bayesian_layers.experiments.running import versions
    from bayesian_layers.experiments.running.demo import with_demo_inputs
    from bayesian_layers.experiments.running.method import export_and_score, train_and_save
    from bayesian_layers.experiments.running.results import report, write_results
    from bayesian_layers.experiments.running.workspace import MethodFolder
    from bayesian_layers.model.exporting import converter_for
    from bayesian_layers.training.trainer import dataset_for

    strategy = make_strategy(settings.strategy, replicas=settings.replicas, tpu=settings.tpu)
    for format in settings.export:
        converter_for(format)  # Raises if its extra is missing.
    loaded = loaded or read_dataset(settings)
    if demo:
        settings, loaded = with_demo_inputs(settings, loaded)
    dataset, chief = for_methods(settings, loaded, strategy.num_replicas_in_sync), is_chief(strategy)
    places = [MethodFolder(settings, method, strategy) for method in settings.method]
    keys = versions.row_keys(dataset) if versions.has_versions(dataset) else []
    claim = folder.claimed(settings, dataset.fingerprint, lambda: versions.make_way(settings.folder, keys))
    with claim if chief else contextlib.nullcontext():
        if chief and keys:
            versions.record_rows(settings.folder, keys)
        damage.refuse_damaged(settings.folder, [n for n in METHODS.names() if n not in settings.method])
        pending = [place.method for place in places if not damage.is_trained(place.path)]
        view = repr((dataset.fingerprint, settings.identity, pending))
        require_agreement(
            strategy, zlib.crc32(view.encode()), "the data, the settings or the methods still to train"
        )
        if chief:
            print(*dataset.notes, f"Writing to {settings.folder}", sep="\n", flush=True)
            for place in places:
                damage.repair(
                    place.path, dataset_for(place.method, dataset.with_latest_rows()).schema, settings.export
                )
        if dataset.form == "features":  # Before the first progress bar, as they have one of their own.
            for rows in dataset.splits.values():
                rows.arrays(1)
        for place in places:
            validated = train_and_save(place, dataset) if place.method in pending else None
            if chief and place.method not in pending:
                print(f"{place.method}  is already trained", flush=True)
            if chief:
                with progress(f"Scoring {place.method}"):
                    export_and_score(
                        place, dataset_for(place.method, dataset), validated, exports=not scores_only
                    )
                results = write_results(settings, dataset)
        if chief and not scores_only:
            report(settings, loaded, results)
        # A worker that left early would bring the chief down.
        require_agreement(strategy, 0, "the end of the run")


def _check_method_names(settings: Settings) -> None:
    known = METHODS.names()
    if not settings.method or not set(settings.method) <= set(known):
        unknown = ", ".join(repr(name) for name in settings.method if name not in known) or "nothing"
        raise RunError(f"Expected --method to list some of {', '.join(known)}; got {unknown}.")
