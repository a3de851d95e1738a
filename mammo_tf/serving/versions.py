"""The numbered model versions in an export directory. Never imports TensorFlow."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from mammo_tf.errors import InputError
from mammo_tf.evaluation.levels import DEFAULT_THRESHOLD
from mammo_tf.files import remove_temporary_files, write_atomically
from mammo_tf.labels.classes import Classes
from mammo_tf.serving.migration import migrate_card

CARD_FILE = "model_card.json"
WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
EXAMPLE_FILE = "assets.extra/phantom.dcm"
EXPORT_FORMAT = 1
SITE_CALIBRATION = "site_calibration"
"""The model card key that `calibrate` adds."""
GRAPH_FILE = "saved_model.pb"
_WITHDRAWN_PREFIX = "withdrawn-"


def list_versions(export: Path) -> dict[int, Path]:
    """Return the version directories in `export`, by version number."""
    return {int(path.name): path for path in export.glob("*") if path.name.isdecimal()}


def _list_complete_versions(export: Path) -> list[Path]:
    """Return the version directories in `export` that contain a graph, in ascending order."""
    return [path for _, path in sorted(list_versions(export).items()) if (path / GRAPH_FILE).is_file()]


def get_name_and_version(directory: Path) -> tuple[str, int | None]:
    """Return the model name and version number of a version `directory`, which need not be numbered."""
    directory = directory if directory.name.isdecimal() else directory.resolve()
    if directory.name.isdecimal():
        return directory.parent.resolve().name, int(directory.name)
    return directory.name, None


def find_version(directory: Path) -> Path:
    """Return `directory` if it is a version directory, or else the latest version in it."""
    if (directory / GRAPH_FILE).is_file():
        return directory
    if not (versions := _list_complete_versions(directory)):
        raise InputError(
            f"{directory} holds no exported model. Use the 'Model' path that `train` prints, not the run's."
        )
    return versions[-1]


def list_withdrawn_versions(export: Path) -> dict[int, Path]:
    """Return the rolled-back version directories in `export`, by version number."""
    paths = export.glob(f"{_WITHDRAWN_PREFIX}*")
    numbers = {path.name.removeprefix(_WITHDRAWN_PREFIX): path for path in paths}
    return {int(number): path for number, path in numbers.items() if number.isdecimal()}


def find_matching_version(model: Path, versions: Mapping[int, Path]) -> Path | None:
    """Return the path in `versions` whose model card equals that of `model`, or None."""
    card = (model / CARD_FILE).read_bytes()
    cards = (path / CARD_FILE for path in versions.values())
    return next((path.parent for path in cards if path.is_file() and path.read_bytes() == card), None)


def roll_back(export: Path) -> tuple[Path, Path]:
    """Rename the latest version so that servers ignore it. Return its new path and the previous version."""
    if not _list_complete_versions(export):
        raise InputError(f"{export} is not a directory of numbered versions, such as saved_models/NAME.")
    with FileLock(export / ".lock"):
        *earlier, latest = _list_complete_versions(export)
        if not earlier:
            raise InputError(f"{export} has no earlier version to roll back to.")
        return latest.rename(export / f"{_WITHDRAWN_PREFIX}{latest.name}"), earlier[-1]


def publish_version(model: Path, export: Path, *, republish: bool = False) -> Path:
    """Copy `model` to the next version in `export`, unless already published. Numbers are never reused.

    With `republish`, it is copied unless it is the latest version.
    """
    export.mkdir(parents=True, exist_ok=True)
    with FileLock(export / ".lock"):
        remove_temporary_files(export)
        _grant_read_access(export)
        versions = list_versions(export)
        candidates = dict(sorted(versions.items())[-1:]) if republish else versions
        if version := find_matching_version(model, candidates):
            return version
        version = export / str(max(versions | list_withdrawn_versions(export), default=0) + 1)
        with write_atomically(version) as temporary_path:  # a server polls this directory
            shutil.copytree(model, temporary_path)
            for path in (temporary_path, *temporary_path.rglob("*")):  # and runs as another user
                path.chmod(0o755 if path.is_dir() else 0o644)
    return version


def _grant_read_access(export: Path) -> None:
    """Make `export` readable by the container's user under any umask, unless it contains unrelated files."""
    versions = {*list_versions(export).values(), *list_withdrawn_versions(export).values()}
    unrelated_paths = [path for path in export.iterdir() if path.name != ".lock" and path not in versions]
    if not unrelated_paths and all((path / GRAPH_FILE).is_file() for path in versions):
        with contextlib.suppress(PermissionError):  # another user owns it and has set its mode
            export.chmod(export.stat().st_mode | 0o055)


def build_base_card(
    classes: Classes, thresholds: Mapping[str, float], *, takes_crops: bool
) -> dict[str, Any]:
    """Return the entries common to all model cards."""
    subject = "One lesion, cropped," if takes_crops else "A whole 2-D mammogram"
    return {
        "format": EXPORT_FORMAT,
        "use": "Research only. Not a medical device.",
        "classes": classes.names,
        "positive_class": classes.positive,
        "threshold": thresholds.get("image", DEFAULT_THRESHOLD if len(classes.names) == 2 else None),
        "thresholds_by_level": dict(thresholds),
        "expects": f"{subject} as a viewer shows it: windowed, tissue bright, any bit depth.",
        "takes_crops": takes_crops,
    }


def read_card(version: Path) -> dict[str, Any]:
    """Read the model card of `version`. Raise an InputError if it is missing or invalid."""
    try:
        check_format(version)
        card: dict[str, Any] = json.loads((version / CARD_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{version / CARD_FILE} is missing or invalid.") from error
    return migrate_card(card)


def get_origin_digest(version: Path) -> str:
    """Return the model card digest that identifies `version` and all of its recalibrated copies."""
    card_digest = hashlib.sha256((version / CARD_FILE).read_bytes()).hexdigest()
    return str(read_card(version).get(SITE_CALIBRATION, {}).get("of", card_digest))


def check_format(version: Path) -> None:
    """Raise an InputError if the format of `version` is newer than EXPORT_FORMAT."""
    card = version / CARD_FILE
    if card.is_file() and json.loads(card.read_bytes()).get("format", 0) > EXPORT_FORMAT:
        raise InputError(f"{version} was exported by a newer mammo-tf. Upgrade to use it.")
