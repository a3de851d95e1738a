"""Atomic file output."""

import csv
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from mammo_tf.errors import InputError

AnyPath = str | os.PathLike[str]
OWNER_ONLY_MODE = 0o700
RUN_MARKER_FILE = ".mammo-tf-run"
_TEMPORARY_PREFIX = ".partial-"


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` if the block succeeds."""
    temporary_path = target.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}{target.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        _remove_path(temporary_path)


@contextmanager
def open_private_file(target: Path) -> Iterator[BinaryIO]:
    """Yield a stream that writes `target` atomically with mode 0600, and syncs it to disk on exit."""
    with write_atomically(target) as temporary_path:
        temporary_path.touch(0o600)
        with temporary_path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
    sync_directory(target.parent)


def sync_directory(directory: Path) -> None:
    """Sync the entries of `directory` to disk. Does nothing on Windows, which cannot open a directory."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_replaceable(path: Path, signature: str, option: str) -> None:
    """Raise an InputError that names `option` if `path` exists and does not begin with `signature`."""
    if not path.parent.is_dir():
        raise InputError(f"{path} cannot be written, because there is no directory {path.parent}.")
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            if file.read(len(signature)) == signature.encode():
                return
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} exists and was not written by mammo-tf. Give {option} another name.")


def is_temporary_path(path: Path) -> bool:
    """Return whether `path` is a temporary path of `write_atomically`."""
    return re.match(re.escape(_TEMPORARY_PREFIX) + "[0-9a-f]{32}", path.name) is not None


def remove_temporary_files(directory: Path) -> None:
    """Remove temporary files that a killed process left in `directory`. The caller must hold its lock."""
    for temporary_path in filter(is_temporary_path, directory.iterdir()):
        _remove_path(temporary_path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as JSON."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read the rows of the UTF-8 CSV file at `path`, each keyed by the header."""
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def print_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to `stream` as CSV, escaping text that a spreadsheet would evaluate."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([_format_cell(value) for value in row] for row in rows)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to `path` atomically, as CSV."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        print_csv(stream, header, rows)


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.7g}"
    # A spreadsheet would evaluate such text as a formula.
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return value
