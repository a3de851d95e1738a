"""Declarations of command-line options, and the options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mammo_tf.cli.values import parse_fraction, parse_pair

Option = Callable[[Any], object]
"""A function that adds an argument to a parser or an argument group."""


def define_option(name: str, metavar: str | None, help_text: str | None = None, **keywords: Any) -> Option:
    """Return an option that takes a value. `keywords` are those of `ArgumentParser.add_argument`."""
    return lambda parser: parser.add_argument(name, metavar=metavar, help=help_text, **keywords)


def define_flag(name: str, help_text: str) -> Option:
    """Return an option that takes no value."""
    return lambda parser: parser.add_argument(name, action="store_true", help=help_text)


def add_options(parser: Any, *options: Option) -> None:
    """Add `options` to a parser or an argument group."""
    for add_option in options:
        add_option(parser)


def define_section(title: str, *options: Option) -> Option:
    """Return `options` as a section of the help with `title`."""
    return lambda parser: add_options(parser.add_argument_group(title), *options)


def define_exclusive(*options: Option) -> Option:
    """Return `options` as a mutually exclusive group."""
    return lambda parser: add_options(parser.add_mutually_exclusive_group(), *options)


define_path = functools.partial(define_option, type=Path)
define_fraction = functools.partial(define_option, type=parse_fraction)
define_pairs = functools.partial(define_option, type=parse_pair, action="append")


def define_certificates(authority: str) -> list[Option]:
    """Return --cert, --key and --ca. `authority` completes the help of --ca."""
    return [
        define_path("--cert", "PEM", "this end's TLS certificate"),
        define_path("--key", "PEM", "its private key"),
        define_path("--ca", "PEM", f"the authority {authority}"),
    ]


def define_beam(action: str) -> Option:
    """Return --beam. `action` names the work that it distributes."""
    return define_option(
        "--beam", "OPTIONS", f"{action} on Apache Beam: --beam='--runner=...'", nargs="?", const=""
    )


MODEL_HELP = "an exported version, its parent for the newest, or builtin"
MODEL = define_path("--model", "DIR", MODEL_HELP, required=True)
PATHS = define_path("paths", "FILE|DIR", nargs="+")
JSON = define_flag("--json", "print JSON")
RUN = define_path("--run", "RUN", "the run that made the model, if it is not found by itself")
PICTURES = define_path("--pictures", "DIR", "gets STEM.png: each image with its findings outlined")
SPACING = define_option(
    "--pixel-spacing", "MM", "for images that state none", dest="pixel_spacing_mm", type=float
)
LESIONS = define_path(
    "--lesions",
    "SHEET",
    "boxes around lesions, as a sheet or COCO JSON; those of test images only measure the findings",
)
COLUMN = define_pairs("--column", "ROLE=C", "name a column, such as patient_id=MRN", dest="columns")
NEW_PATIENTS = define_flag(
    "--new-patients", "ids that the earlier model was trained on mean other patients here"
)
MODEL_SOURCE = [
    define_exclusive(
        define_path("--model", "DIR", f"{MODEL_HELP} (the default)"),
        define_option("--server", "HOST:PORT", "TensorFlow Serving or `mammo-tf serve`"),
    ),
    define_option("--name", None, "the model's name on the server (default: mammo, or what `serve` holds)"),
]
COHORT = [
    define_path("data", "DATA", "the directory of images"),
    define_path("--labels", "SHEET", "CSV, TSV, xlsx or xls (default: found in DATA)"),
    define_option("--label-column", "C", "default: label, or another usual name"),
    COLUMN,
    define_pairs(
        "--classes",
        "NAME=V,V",
        "group label values; the last class is the positive one",
        action="extend",
        nargs="+",
    ),
    define_pairs("--where", "COLUMN=V,V", "use only rows with one of these values"),
    define_option("--unlisted", "CLASS", "the class of images that have no row (default: leave them out)"),
    define_flag(
        "--independent-images",
        "images without a usable patient id are each of another patient, and headers join no patients",
    ),
    define_flag("--crops", "the images are lesion crops already"),
]
REPORT = [
    define_option(
        "--subgroup",
        "COLUMN",
        "also report results by this column, and check it for shortcuts",
        dest="subgroups",
        action="append",
    ),
    define_fraction(
        "--prevalence",
        "P",
        "the share of positives in screening, for which the report gives a PPV (default: 0.5%%)",
    ),
    NEW_PATIENTS,
    SPACING,
]
TRAINING = [
    *COHORT,
    *REPORT,
    define_option(
        "--pipeline",
        "NAME|FILE",
        "whole-image (default), calcification, either with -paper after it, or a TOML file",
        default="whole-image",
    ),
    define_pairs("--set", "KEY=VALUE", "change a setting, such as classifier.passes=8", dest="settings"),
    LESIONS,
    define_path("--from", "RUN", "start from an earlier run's network", dest="start_from"),
    define_fraction(
        "--sensitivity",
        "S",
        "set the thresholds for this sensitivity, such as 0.9 (default: where it meets specificity)",
    ),
    define_option("--seed", "N", "default: 0", type=int),
    define_path("--out", "RUN", "default: runs/DATANAME-PIPELINE-FINGERPRINT"),
    define_path("--export", "DIR", "gets the next version (default: saved_models/DATANAME-PIPELINE)"),
    define_flag("--force", "export even if the served version is better or has other classes"),
]
