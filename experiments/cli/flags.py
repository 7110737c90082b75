"""The subcommands, their flags and their help."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.experiments.config import EXPORTS, EXTRA_SCORES, STRATEGIES, Settings
from bayesian_layers.experiments.reproduce import reproduction_names
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.options import DEFAULT_BERT

NUMERIC_LIKELIHOODS = LIKELIHOODS.names(for_classes=False)


def _number(kind: type, expected: str, accepts: Callable[[float], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}; got {text!r}")

    return parse


_COUNT: dict[str, Any] = {
    "type": _number(int, "a whole number of at least 1", lambda n: n >= 1),
    "metavar": "N",
}
_SEED: dict[str, Any] = {
    "type": _number(int, "a whole number from 0 to 2147483647", lambda n: 0 <= n < 2**31),
    "metavar": "N",
}
_RATE: dict[str, Any] = {
    "type": _number(float, "a positive number", lambda r: 0 < r < math.inf),
    "metavar": "RATE",
}
_SOURCE: dict[str, Any] = {"action": "append", "metavar": "SOURCE"}


def _names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def make_parser() -> argparse.ArgumentParser:
    """The parser. Its result has the subcommand's name as `command`, and only the flags that were given."""
    parser = argparse.ArgumentParser(
        prog="bayesian-layers", description="Train, compare and serve networks that report their uncertainty."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # A flag that is not given is left out, so each default is written once, where it is used.
        sub = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        sub.set_defaults(command=name)
        return sub

    _add_run_flags(command("run", "Train each method, score it, save and export it, and write a report."))

    add = command("predict", "Print a CSV of predictions and their uncertainty.").add_argument
    add("folder", metavar="OUT/METHOD", help="the folder of one trained method")
    add("file", metavar="FILE", help="the rows to predict")
    add("--samples", **_COUNT, help="posterior draws in each prediction (default: as in the run)")
    add("--seed", **_SEED, help="the seed of the draws (default: 0)")
    add("--batch-size", **_COUNT, help="how many rows to predict at once")
    add(
        "--keep",
        type=_names,
        metavar="COLUMN,...",
        help="copy these columns, such as an ID, beside the answers",
    )
    _add_notation_flags(add)

    summary = "Check new rows against the run's, and write a page. The exit status is 3 after an alarm."
    add = command("monitor", summary).add_argument
    add("folder", metavar="OUT/METHOD", help="the folder of one trained method")
    add("files", nargs="+", metavar="FILE", help="batches of rows, oldest first, with their target if known")
    add(
        "--false-alarm-rate",
        type=_number(float, "a rate between 0 and 1, such as 0.01", lambda rate: 0 < rate < 1),
        metavar="RATE",
        help="the greatest chance that files with no change raise any alarm (default: 0.01)",
    )
    add("--out", metavar="FILE", help="the page (default: OUT/METHOD/monitor.html)")
    _add_notation_flags(add)

    add = command("reproduce", "Run a published experiment, and compare with its paper.").add_argument
    add("name", choices=reproduction_names(), help="the experiment")
    add(
        "--data",
        action="append",
        metavar="FOLDER",
        help="a folder of its data files; others come from TensorFlow Datasets",
    )
    add("--full", action="store_true", help="run at the published size, which needs a GPU or a TPU")
    add(
        "--only",
        type=_names,
        metavar="NAME,...",
        help="run only these rows of the table, or only these data sets",
    )
    add("--strategy", choices=STRATEGIES, help="as for `run`")
    add("--out", metavar="FOLDER", help="default: runs/NAME; the same command resumes the runs in it")

    add = command("check-device", "Check the layers on this GPU or TPU.").add_argument
    add("--strategy", choices=STRATEGIES, help="as for `run`")
    add("--tpu", metavar="NAME", help="as for `run`")
    add("--only", action="append", metavar="PART", help="check only the cases whose name holds this")
    return parser


def _add_notation_flags(add: Callable[..., Any]) -> None:
    add("--decimal", choices=("point", "comma"), help="the decimal mark, if the file leaves it in doubt")
    add("--date-order", choices=("dmy", "mdy"), help="day or month first, if the file leaves it in doubt")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add: Callable[..., Any] = parser.add_argument_group("data").add_argument
    add(
        "--data",
        **_SOURCE,
        help="a table, an .npz, an image folder, a TensorFlow Datasets name or `digits`; repeat to join "
        "several. Without it, the demo: digits, scored also on letters and on rotated digits",
    )
    add("--validation", **_SOURCE, help="default: a seeded split of --data")
    add("--test", **_SOURCE, help="default: a seeded split of --data")
    add("--ood", **_SOURCE, help="out-of-distribution inputs: see whether each method notices them")
    add(
        "--extra-scores",
        type=_names,
        metavar="NAME,...",
        help=f"further scores for --ood: any of {', '.join(EXTRA_SCORES)} "
        f"(default: {','.join(Settings.extra_scores)})",
    )
    add(
        "--shift",
        nargs="?",
        const="corruptions",
        metavar="SOURCE",
        help="also score under 15 image corruptions at 5 severities; or under `rotation`; or on a published "
        "set: cifar10_corrupted, imagenet2012_corrupted, mnist_corrupted",
    )
    add("--shift-rows", **_COUNT, help=f"test images to corrupt or rotate (default: {Settings.shift_rows})")
    add("--label-counts", metavar="FILE", help="an .npz with `counts`: people's votes on each test row")
    add("--target", metavar="COLUMN", help="the column to predict (default: the last)")
    add("--task", choices=("classification", "regression"), help="default: from the target")
    add("--split-by", metavar="COLUMN[=VALUE,...]", help="hold out a column's latest fifth, or these values")
    add(
        "--groups",
        metavar="COLUMN",
        help="the IDs of people or things that recur, or `none` (default: found)",
    )
    add("--time", metavar="COLUMN", help="the rows' dates, or `none` (default: found)")
    add("--exposure", metavar="COLUMN", help="the expected count or amount is in proportion to this column")
    add("--text-column", metavar="COLUMN", help="the column of text, for --pretrained or --model bert")
    add("--categorical", action="append", metavar="COLUMN", help="read this column's numbers as categories")
    add("--ignore", action="append", metavar="COLUMN", help="leave a column out")
    add("--image-size", **_COUNT, help="resize images to this many pixels a side")
    _add_notation_flags(add)

    add = parser.add_argument_group("model").add_argument
    add("--model", help="mlp (the default), lenet, lenet-WIDTH, wrn-DEPTH-WIDTH or bert")
    add(
        "--method",
        type=_names,
        metavar="NAME,...",
        help=f"any of {', '.join(METHODS.names())} (default: {','.join(Settings.method)})",
    )
    add(
        "--likelihood",
        choices=NUMERIC_LIKELIHOODS,
        metavar="NAME",
        help=f"for a numeric target: {', '.join(NUMERIC_LIKELIHOODS)}",
    )
    add("--heteroscedastic", action="store_true", help="predict the noise of each row's target or label")
    add("--ensemble-size", **_COUNT, help=f"members of any ensemble (default: {Settings.ensemble_size})")
    add(
        "--split-batch",
        action="store_true",
        help="divide each batch among the members of batch-ensemble or rank1, which is faster",
    )
    add("--diversity", choices=("weights", "functions"), help="add a penalty that keeps those members apart")
    add("--diversity-weight", type=_RATE["type"], metavar="W", help="the weight of that penalty")
    add(
        "--pretrained",
        metavar="NAME",
        help="a pretrained model for images or text: a Hugging Face name such as facebook/dinov2-small, a "
        "KerasHub preset or a folder. Each method trains a head on it, and lora-ensemble also fine-tunes it. "
        f"With --model bert, the checkpoint to fine-tune (default: {DEFAULT_BERT})",
    )
    add("--max-length", **_COUNT, help="cut each text to this many tokens (default: from the longest text)")
    add(
        "--pooling",
        choices=("mean", "cls"),
        help=f"how --model bert pools its tokens (default: {Settings.pooling})",
    )

    add = parser.add_argument_group("training").add_argument
    add("--recipe", choices=("cifar",), help="the published Wide-ResNet schedule of each method")
    add("--epochs", **_COUNT, help="passes over the training rows (default: from their number)")
    add("--batch-size", **_COUNT, help="rows in a step, over all replicas")
    add("--learning-rate", **_RATE, help="the peak of the learning-rate schedule")
    add(
        "--kl-weight",
        type=_RATE["type"],
        metavar="W",
        help="multiplies the KL term; below 1, the prior counts for less",
    )
    add("--crop-and-flip", action="store_true", help="shift and mirror training images at random")
    add("--augmix", action="store_true", help="train on images with AugMix and its consistency loss")
    add("--samples", **_COUNT, help=f"posterior draws in a prediction (default: {Settings.samples})")
    add("--seed", **_SEED, help=f"seeds the splits, the weights and the noise (default: {Settings.seed})")
    add(
        "--false-alarm-rate",
        type=_number(float, "a share between 0 and 1, such as 0.05", lambda rate: 0 < rate < 1),
        metavar="RATE",
        help="add `is_ood`, which flags inputs unlike the training rows, and this share of ordinary ones "
        "(default: 0.05 on a pretrained model; else no flag)",
    )
    add(
        "--conformal",
        type=_number(float, "a level between 0 and 1, such as 0.9", lambda level: 0 < level < 1),
        metavar="LEVEL",
        help="add prediction sets or intervals that hold the target this often",
    )
    add(
        "--conformal-by", metavar="class|COLUMN", help="do so within each class, or each category of a column"
    )

    add = parser.add_argument_group("devices and output").add_argument
    add("--strategy", choices=STRATEGIES, help="the tf.distribute strategy; multi-worker reads TF_CONFIG")
    add("--replicas", **_COUNT, help="for mirrored (default: every GPU; without one, 2 on the CPU)")
    add("--tpu", metavar="NAME", help="the TPU's name or address (default: local, as on a TPU VM)")
    add("--tensorboard", action="store_true", help="log to OUT/METHOD/tensorboard")
    add(
        "--export",
        type=_names,
        metavar="FORMAT,...",
        help=f"also export to these formats: {', '.join(EXPORTS)}",
    )
    add("--show-rows", action="store_true", help="let the report show test images, texts and targets")
    add("--out", metavar="FOLDER", help="default: runs/DATA-MODEL; the same command resumes a run in it")
