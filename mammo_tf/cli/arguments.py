"""The argument parser for all commands."""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from mammo_tf.cli import options
from mammo_tf.cli.options import (
    define_exclusive,
    define_flag,
    define_fraction,
    define_option,
    define_path,
)
from mammo_tf.cli.values import parse_count, parse_port, parse_ratio


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See `{self.prog} --help`.\n")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"mammo-tf {version('mammo-tf')}")
        parser.exit()


def _define_output(name: str, default: str) -> options.Option:
    return define_path(name, "DIR", f"default: {default}", default=Path(default))


def _define_port(default: int) -> options.Option:
    help_text = f"default: {default}; 0 takes a free one"
    return define_option("--port", None, help_text, type=parse_port, default=default)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mammo-tf",
        description="Train mammography classifiers, measure them on held-out patients, and serve them.",
        epilog="Research software, not a medical device. Start with `mammo-tf demo`.",
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, default=argparse.SUPPRESS, help="print the version"
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add_command(name: str, summary: str) -> Callable[..., None]:
        """Add a command, and return a function that adds options to it."""
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        return functools.partial(options.add_options, command)

    add = add_command("train", "train a model, measure it and export it")
    folds_help = "patient-grouped folds, unless the sheet has a split column"
    add(*options.TRAINING, define_option("--folds", "K", folds_help, type=int))
    add(options.define_beam("read, transform and extract features"))

    add = add_command("sweep", "try settings on validation patients, then train and test the best")
    vary_help = "a setting and its values, such as classifier.passes=3,5,8"
    add(*options.TRAINING, options.define_pairs("--vary", "KEY=V,V", vary_help, required=True))
    ratios_help = "of training to validation patients (default: 7:3)"
    add(define_option("--ratios", "A:B", ratios_help, type=parse_ratio, nargs="+", default=[(7, 3)]))

    add = add_command("evaluate", "measure an exported model on another cohort, and write its report")
    add(*options.COHORT, *options.REPORT, options.LESIONS, options.MODEL)
    add(define_path("--out", "RUN", "gets the metrics and report", required=True), options.RUN)

    add = add_command("calibrate", "refit a model's probabilities and thresholds on a local sample")
    add(*options.COHORT, options.NEW_PATIENTS, options.SPACING, options.MODEL)
    add(define_path("--export", "DIR", "gets the new version", required=True))
    sensitivity = define_fraction("--sensitivity", "S", "the share of the most severe class to catch")
    specificity = define_fraction("--specificity", "S", "such as 0.9, which recalls 10%% of normal exams")
    add(define_exclusive(sensitivity, specificity))
    add(define_path("--out", "RUN", "default: runs/DATANAME-calibrate-FINGERPRINT"), options.RUN)
    add(define_flag("--force", "export even if the served version is of another model"))

    add = add_command("compare", "compare two runs on the patients that both held out")
    add(define_path("first", "RUN"), define_path("second", "RUN", "differences are this run less the first"))
    add(options.JSON)

    add = add_command("inspect", "show what training would read, from headers alone")
    add(*options.COHORT, options.LESIONS)
    add(define_flag("--pixels", "also decode each image, to find damaged ones and copies"), options.JSON)

    add = add_command("predict", "score images, as CSV on standard output")
    add(options.PATHS, *options.MODEL_SOURCE)
    by_help = "combine the views of each exam (default: image)"
    add(define_option("--by", None, by_help, choices=("image", "breast", "patient"), default="image"))
    labels_help = "any sheet that train takes, for the patient, exam, side and pixel spacing of each file"
    add(define_path("--labels", "SHEET", labels_help), options.COLUMN)
    add(define_path("--heatmaps", "DIR", "gets STEM.png: each image with its heat map or box"))
    add(options.PICTURES)
    add(define_path("--worklist", "FILE", "gets a page of the exams, the most suspicious first"))
    add(define_path("--dicom", "DIR", "gets three DICOM objects for each exam, for a PACS"))
    add(define_path("--findings", "FILE", "gets a CSV of each image's ranked, scored boxes"))
    add(options.SPACING, options.define_beam("score"))
    tls = define_flag("--tls", "encrypt; --ca and --cert imply it")
    files = options.define_certificates("that signed the server's certificate (default: the usual ones)")
    timeout = define_option("--timeout", "SECONDS", "for each image (default: 120)", type=float)
    in_flight_help = "requests at a time (default: one more than the cores)"
    in_flight = define_option("--in-flight", "N", in_flight_help, type=parse_count)
    add(options.define_section("with --server", tls, *files, timeout, in_flight))

    add = add_command("serve", "answer TensorFlow Serving's gRPC calls on loopback, without Docker")
    directory = define_path("directory", "DIR", f"{options.MODEL_HELP} (the default)", nargs="?")
    add(define_exclusive(directory, define_path("--model", "DIR", "the same as DIR")))
    add(_define_port(8500), define_option("--name", None, "default: the export directory's name"))
    add(*options.define_certificates("that must have signed a client's certificate"))

    add = add_command("listen", "receive exams from a PACS, and send their results back")
    add(*options.MODEL_SOURCE)
    add(define_path("--spool", "DIR", "keeps images until their results are delivered", required=True))
    add(define_option("--send", "AE@HOST:PORT", "the destination of all results", required=True))
    host_help, allow_help = "default: 127.0.0.1; any other needs --allow", "the only callers that may send"
    add(_define_port(11112), define_option("--host", "ADDRESS", host_help, default="127.0.0.1"))
    add(define_option("--allow", "AE@HOST", allow_help, action="extend", nargs="+", default=[]))
    add(define_option("--ae-title", "AE", "our own (default: MAMMO_TF)", default="MAMMO_TF"))
    quiet_help = "score an exam once no image of it has come for this long (default: 30)"
    add(define_option("--quiet-seconds", "S", quiet_help, type=float, default=30), options.SPACING)
    files = options.define_certificates("that must have signed a caller's certificate")
    send_ca = define_path("--send-ca", "PEM", "send results by TLS, trusting this authority")
    server_ca = define_path("--server-ca", "PEM", "reach --server by TLS, trusting this authority")
    add(options.define_section("TLS", *files, send_ca, server_ca))

    add = add_command("builtin", "write the built-in model as an export, for TensorFlow Serving")
    add(_define_output("--export", "saved_models/builtin"))
    add(
        define_option(
            "--weights", "FILE", "a copy of ResNet18's weights, without internet", default="imagenet"
        )
    )

    add = add_command("serving-files", "write the Dockerfiles, compose files and example clients")
    add(_define_output("--out", "serving"))

    add = add_command(
        "rollback", "withdraw an export's newest version, so that servers go back to the one before"
    )
    add(define_path("export", "DIR", "the directory of numbered versions"))

    add = add_command("preview", "write images as they are after marker removal")
    add(options.PATHS, define_path("--out", "DIR", "gets STEM.png for each file", required=True))

    add = add_command("locate", "find calcification clusters, as CSV on standard output; needs no model")
    top = define_option("--top", "N", "most boxes for an image (default: 3)", type=parse_count, default=3)
    add(options.PATHS, top, options.PICTURES, options.SPACING)

    add = add_command("features", "print the 552 handcrafted features of lesion crops, as CSV")
    add(options.PATHS, options.SPACING)

    add = add_command("cache", "show where the cache is and how large")
    add(define_flag("--clear", "empty it first"))

    add = add_command("phantoms", "write simulated mammograms, with which to try the other commands")
    add(_define_output("--out", "phantoms"))

    add = add_command(
        "demo", "take phantoms through the built-in model, train, export, serve and a gRPC query"
    )
    add(_define_output("--out", "demo"))
    return parser


def parse_arguments(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Parse `arguments` into the command name and its keyword arguments."""
    parser = _build_parser()
    namespace, unknown_arguments = parser.parse_known_args(arguments)
    keywords = vars(namespace)
    parser.prog += f" {keywords['command']}"  # so that errors refer to the subcommand's --help
    if unknown_arguments:
        parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    for name in ("columns", "classes", "where"):
        if pairs := keywords.get(name):
            keywords[name] = {key: value if name == "columns" else _split_list(value) for key, value in pairs}
            if len(keywords[name]) < len(pairs):
                advice = "give each key once, with comma-separated values"
                parser.error(f"{name} repeats a key in {pairs}; {advice}")
    return keywords


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
