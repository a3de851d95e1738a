"""Discovery of candidate image files in user-specified directories."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydicom.misc import is_dicom

from mammo_tf.errors import InputError
from mammo_tf.files import RUN_MARKER_FILE
from mammo_tf.log import logger

# DICOM files may have any extension or none, so only known non-image types are skipped.
_DOCUMENT_SUFFIXES = {
    ".csv", ".tsv", ".xls", ".xlsx", ".xlsm", ".ods", ".txt", ".md", ".json", ".toml", ".xml", ".html",
    ".htm", ".pdf", ".db",
}  # fmt: skip
_DOCUMENT_NAMES = {"readme", "license", "licence"}
_HIDDEN_PREFIXES = (".", "__MACOSX")
_OUTPUT_MARKER_FILES = {RUN_MARKER_FILE, "saved_model.pb"}
_DICOM_RESULT = re.compile(r"mammo-tf-(SR|PR|SC)-[\d.]+\.dcm")
# The web pages of a patient's disc, with reduced copies of its DICOM images (IHE Portable Data for Imaging).
_DISC_WEB_DIRECTORY = "IHE_PDI"


class DirectoryListing(NamedTuple):
    """The result of a recursive directory search."""

    files: list[Path]
    """Candidate image files."""
    skipped_counts: Counter[str]
    """The number of skipped files for each reason."""


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Expand the directories among `paths` to candidate image files, and print the skipped counts."""
    files, skipped_counts = [], Counter[str]()
    for path in paths:
        listing = list_directory(path) if path.is_dir() else DirectoryListing([path], Counter())
        if not listing.files:
            raise InputError(f"There are no image files in {path}.")
        files += listing.files
        skipped_counts += listing.skipped_counts
    if skipped_counts:
        logger.info(format_skipped_counts(skipped_counts))
    return files


def format_skipped_counts(counts: Counter[str]) -> str:
    """Format `counts` of skipped files, keyed by reason, as one sentence."""
    return f"Passed over: {', '.join(f'{reason} ({count})' for reason, count in counts.most_common())}."


def list_directory(directory: Path, sheets: Iterable[Path] = ()) -> DirectoryListing:
    """Search `directory` recursively, following symlinks. An unreadable subdirectory is listed as a file.

    `sheets` are read by the caller, and so are not counted as skipped.
    """
    files: list[Path] = []
    sheet_paths = {sheet.resolve() for sheet in sheets}
    skipped_counts, visited = Counter[str](), set()
    walk = os.walk(directory, followlinks=True, onerror=lambda error: files.append(Path(error.filename)))
    for parent, subdirectories, names in walk:
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        if Path(parent) != directory and (reason := _get_directory_skip_reason(Path(parent).name, names)):
            skipped_counts[reason] += sum(len(nested_names) for _, _, nested_names in os.walk(parent))
            subdirectories.clear()
            continue
        subdirectories.sort()
        for path in (Path(parent, name) for name in sorted(names)):
            if reason := _get_file_skip_reason(path):
                skipped_counts[reason] += Path(real_path, path.name) not in sheet_paths
            else:
                files.append(path)
    return DirectoryListing(files, +skipped_counts)


def _get_directory_skip_reason(name: str, file_names: list[str]) -> str:
    if name.startswith(_HIDDEN_PREFIXES):
        return "hidden files"
    if name.upper() == _DISC_WEB_DIRECTORY:
        return "files of a disc's web pages"
    return "files of mammo-tf's runs and models" if _OUTPUT_MARKER_FILES.intersection(file_names) else ""


def _get_file_skip_reason(path: Path) -> str:
    if path.name.startswith(_HIDDEN_PREFIXES):
        return "hidden files"
    if _DICOM_RESULT.fullmatch(path.name):
        return "results of mammo-tf"
    has_document_name = path.name.lower() in _DOCUMENT_NAMES or path.suffix.lower() in _DOCUMENT_SUFFIXES
    if has_document_name and not (path.is_file() and os.access(path, os.R_OK) and is_dicom(path)):
        return "sheets and documents"
    return ""
