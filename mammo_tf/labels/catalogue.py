"""An index of the files in a data directory, with their headers, by the names that a sheet may use."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mammo_tf.labels.identifiers import to_id_key
from mammo_tf.progress import track_progress
from mammo_tf.reading.file_discovery import list_directory
from mammo_tf.reading.header import Header
from mammo_tf.reading.mammogram import NOT_AN_IMAGE_ERROR
from mammo_tf.reading.reader import read_header
from mammo_tf.reading.workers import get_reader_pool

HeaderReader = Callable[[Sequence[Path]], Iterable[Header]]
_EXTENSION = re.compile(r"\.(dcm|dicom|dic|ima|png|pgm|jpe?g|tiff?)$")
# Includes unsupported formats and partial downloads, which must be reported instead of skipped.
_IMAGE_LIKE = re.compile(
    rf"{_EXTENSION.pattern[:-1]}\b|\.(bmp|gif|webp|heic|jpx|img|raw|nii|nrrd|mh[ad]|npy|part)$"
)


@dataclass(frozen=True, eq=False)
class DataFile:
    """A file in the data directory, with its header."""

    path: Path
    name: str
    """Its path relative to the data directory."""
    header: Header

    @property
    def is_non_image(self) -> bool:
        """Whether it has neither image content nor an image extension, such as a viewer on a DICOM disc."""
        has_other_extension = self.path.suffix[1:].isalpha() and not _IMAGE_LIKE.search(self.name.casefold())
        return has_other_extension and str(self.header.error) == NOT_AN_IMAGE_ERROR


def split_path(name: str) -> tuple[str, ...]:
    """Split the path `name` into components, ignoring case, slash direction and image extension."""
    text = _EXTENSION.sub("", name.casefold().replace("\\", "/"))
    return tuple(to_id_key(part) for part in text.split("/") if part not in ("", "."))


class Catalogue:
    """The files in `directory`, or only those at `paths` below it, with their headers."""

    def __init__(
        self,
        directory: Path,
        paths: Sequence[Path] | None = None,
        read_headers: HeaderReader | None = None,
        sheets: Iterable[Path] = (),
    ) -> None:
        self.directory, self.skipped_counts = directory, Counter[str]()
        if paths is None:
            paths, self.skipped_counts = list_directory(directory, sheets)
        read_headers = read_headers or get_reader_pool().read_headers
        headers = track_progress(read_headers(paths), "Reading headers", len(paths), keep_bar=False)
        self.files = [
            DataFile(path, Path(os.path.relpath(path, directory)).as_posix(), header)
            for header, path in zip(headers, paths, strict=True)
        ]
        self._by_path = {os.path.normpath(file.path.absolute()): file for file in self.files}

    def build_index(self, get_keys: Callable[[DataFile], Iterable[object]]) -> dict[object, list[DataFile]]:
        """Map each non-empty key that `get_keys` returns to its files."""
        index = defaultdict(list)
        for file in self.files:
            for key in filter(None, set(get_keys(file))):
                index[key].append(file)
        return dict(index)

    @functools.cached_property
    def _by_path_suffix(self) -> dict[object, list[DataFile]]:
        def get_keys(file: DataFile) -> list[object]:
            parts = split_path(os.path.normpath(file.path.absolute()))
            return [file.header.instance_uid, *(parts[start:] for start in range(len(parts)))]

        return self.build_index(get_keys)

    def find_files(self, name: str) -> list[DataFile]:
        """Return the files that match `name` as a path, a path suffix, a stem or a SOP Instance UID."""
        path = self.directory / name.replace("\\", "/")
        key = os.path.normpath(path.absolute())
        if key not in self._by_path and os.path.isfile(key):  # noqa: PTH113 - Path.is_file raises on long names
            self._by_path[key] = DataFile(path, name, read_header(path))  # outside the data directory
        if key in self._by_path:
            return [self._by_path[key]]
        index = self._by_path_suffix
        files = index.get(name) or index.get(split_path(name)) or self._find_relocated_files(name)
        same_extension = [file for file in files if file.path.suffix.casefold() == path.suffix.casefold()]
        return same_extension or files

    @functools.cached_property
    def _by_name(self) -> dict[object, list[DataFile]]:
        return self.build_index(lambda file: [split_path(file.name)])

    def _find_relocated_files(self, name: str) -> list[DataFile]:
        parts = split_path(name)
        if re.match(r"[/\\]|\w:", name):
            suffixes = [parts[start:] for start in range(1, len(parts))]
        else:
            suffixes = [parts[1:]] if parts[:1] == split_path(self.directory.resolve().name) else []
        return next((self._by_name[suffix] for suffix in suffixes if suffix in self._by_name), [])
