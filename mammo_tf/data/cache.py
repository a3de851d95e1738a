"""On-disk LRU cache of arrays, keyed by a digest of all their inputs."""

import contextlib
import functools
import hashlib
import importlib.util
import io
import json
import os
import re
import shutil
import threading
import time
import zipfile
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import platformdirs
from numpy.typing import NDArray

from mammo_tf.errors import InputError
from mammo_tf.files import OWNER_ONLY_MODE, is_temporary_path, write_atomically

Arrays = dict[str, NDArray[Any]]
_DEFAULT_LIMIT_GB = 30
_MIN_FREE_BYTES = 3e9
_STALE_SECONDS = 60
# NumPy parses an array's header with `ast`, which in Python 3.11 can fail in two threads at once.
_load_lock = threading.Lock()


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 hex digest of `parts`, serialised as JSON."""
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def hash_code(*modules: str) -> str:
    """Hash the files of `modules` (modules or packages), so that a code change invalidates cache keys."""
    files = []
    for specification in filter(None, map(importlib.util.find_spec, modules)):
        origin = Path(specification.origin or "")
        files += sorted(origin.parent.rglob("*")) if specification.submodule_search_locations else [origin]
    return compute_digest(
        [hash_file(file) for file in files if file.is_file() and "__pycache__" not in file.parts]
    )


def _read_limit_bytes() -> float:
    value = os.environ.get("MAMMO_TF_CACHE_GB") or _DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if float(value) >= 0:  # false for NaN
            return float(value) * 1e9
    raise InputError(f"MAMMO_TF_CACHE_GB must be a number of at least 0, got {value!r}.")


class Cache:
    """A size-limited directory of compressed arrays with LRU eviction.

    Other runs share the directory, so an entry may disappear at any time and must then be recomputed.
    """

    @staticmethod
    def get_root_directory() -> Path:
        """Return the root directory of all mammo-tf caches."""
        return Path(os.environ.get("MAMMO_TF_CACHE") or platformdirs.user_cache_dir("mammo-tf"))

    def __init__(self, directory: Path | None = None, *, unlimited: bool = False) -> None:
        """Open the cache in `directory`. With `unlimited`, the caller must check the free space."""
        self._unlimited = unlimited
        self.directory = directory or self.get_root_directory() / "arrays"
        self.directory.mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
        self._limit_bytes, self._open_time = _read_limit_bytes(), time.time() - 1
        self._lock = threading.Lock()
        self._scan_entries()

    def _scan_entries(self) -> None:
        entries = []
        for path in self.directory.iterdir():
            if not (is_temporary_path(path) or re.fullmatch("[0-9a-f]{64}", path.stem)):
                continue  # not a cache file, so never evicted
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if is_temporary_path(path) and status.st_mtime < self._open_time - _STALE_SECONDS:
                    path.unlink()
                else:
                    entries.append((status.st_mtime, status.st_size, path))
        self._sizes = {path: size for _, size, path in sorted(entries, reverse=True)}
        self._used_bytes, self._eviction_candidates = sum(self._sizes.values()), list(self._sizes)

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.blosc"

    def get_used_bytes(self) -> int:
        """Return the total size of the entries."""
        return self._used_bytes

    def get_max_bytes(self) -> float:
        """Return the size limit, reduced if necessary to leave `_MIN_FREE_BYTES` of disk space."""
        available_bytes = self._used_bytes + shutil.disk_usage(self.directory).free - _MIN_FREE_BYTES
        return max(min(self._limit_bytes, available_bytes), 0)

    def clear(self) -> None:
        """Remove every entry."""
        for path in self._sizes:
            path.unlink(missing_ok=True)
        self._scan_entries()

    def has(self, key: str) -> bool:
        """Return whether `key` is cached, and mark it as used so that this run does not evict it."""
        try:
            os.utime(self._get_path(key))
        except OSError:
            return False
        return True

    def get(self, key: str) -> Arrays | None:
        """Return the entry for `key`, or None if it is missing or corrupt."""
        path = self._get_path(key)
        try:
            archive = imagecodecs.blosc2_decode(path.read_bytes(), numthreads=1)
            with _load_lock, np.load(io.BytesIO(archive)) as entry:
                os.utime(path)
                return dict(entry)
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile):
            return None

    def put(self, key: str, arrays: Arrays, *, reserved_bytes: float = 0) -> bool:
        """Store `arrays` if that leaves `reserved_bytes` free, and return whether they were stored."""
        np.savez(archive := io.BytesIO(), allow_pickle=False, **arrays)
        # Most values are 16-bit; the byte shuffle groups their high bytes, which compress well.
        content = imagecodecs.blosc2_encode(
            archive.getvalue(), 1, compressor="zstd", shuffle="shuffle", typesize=2, numthreads=1
        )
        path = self._get_path(key)
        with self._lock:
            # `has` also protects the entry that is being replaced from eviction.
            if not self.has(key):
                self._used_bytes -= self._sizes.pop(path, 0)  # another process may have removed it
            added_bytes = len(content) - self._sizes.get(path, 0)
            if not self._evict_entries(added_bytes + reserved_bytes):
                return False
            try:
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
            except OSError:  # the disk is full, or another process is clearing the cache
                return False
            self._used_bytes, self._sizes[path] = self._used_bytes + added_bytes, len(content)
        return True

    def move_from(self, source: "Cache") -> None:
        """Move the entries of `source` into this cache."""
        for path in source._sizes:
            if (entry := source.get(path.stem)) is not None:
                self.put(path.stem, entry)
            path.unlink(missing_ok=True)

    def _evict_entries(self, size: float) -> bool:
        """Evict entries unused since opening until `size` bytes fit, and return whether they do."""
        while not self._unlimited and self._used_bytes + size > self.get_max_bytes():
            if not self._eviction_candidates:
                return False
            path = self._eviction_candidates.pop()
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime >= self._open_time:
                    continue
                path.unlink()
            self._used_bytes -= self._sizes.pop(path, 0)
        return True
