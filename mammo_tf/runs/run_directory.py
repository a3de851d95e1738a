"""The run directory: atomically written stages, and the record that marks a run as finished."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mammo_tf import files
from mammo_tf.data.cache import compute_digest, hash_code
from mammo_tf.errors import InputError
from mammo_tf.runs import migration

RUN_FORMAT = 1
CLASSIFIER_DIRECTORY = "classifier"
NETWORK_FILE = "network.safetensors"
REGIONS_FILE = "regions.npz"
REPORT_FILE = "report.html"
_RECORD_FILE = "run.json"


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    model: Path
    """The exported version, or the copy in the run directory if `held_back` is set."""
    metrics: dict[str, Any]
    record: dict[str, Any]
    """The content of run.json."""
    held_back: bool = False
    release_note: str = ""
    """The result of comparing the model with the previously served version."""


class RunDirectory:
    """The directory of one run, where stages are written and resumed."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self._fingerprint = path, fingerprint
        self.model = path / "model"
        self.seconds: dict[str, float] = {}
        self._stage_root = path / "stages"

    def read_json(self, name: str) -> dict[str, Any]:
        """Parse the run's JSON file `name`."""
        try:
            return migration.read_json(self.path / name)
        except ValueError as error:
            raise InputError(f"{self.path / name} is damaged. Choose another --out.") from error

    def read_finished_record(self) -> dict[str, Any] | None:
        """Return run.json, or None if unfinished. Raise InputError if `path` has unrelated content."""
        if (self.path / _RECORD_FILE).is_file():
            record = self.read_json(_RECORD_FILE)
            if record.get("fingerprint") != self._fingerprint:
                raise InputError(
                    f"{self.path} holds a finished run with other data or settings, and is never "
                    "overwritten. Choose another --out."
                )
            return record
        is_empty = not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir()))
        if not is_empty and not (self.path / files.RUN_MARKER_FILE).exists():
            raise InputError(f"{self.path} exists and is not a run. Give --out a new or empty directory.")
        return None

    @contextmanager
    def acquire_lock(self, images: list[str]) -> Iterator[None]:
        """Lock the directory for this run. Stages resume only with the same code and `images`."""
        code = hash_code("mammo_tf")
        self._stage_root = self.path / "stages" / compute_digest(self._fingerprint, code, images)[:16]
        self.path.mkdir(parents=True, exist_ok=True)
        self.path.chmod(files.OWNER_ONLY_MODE)
        (self.path / files.RUN_MARKER_FILE).touch()
        self._stage_root.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self._stage_root.parent / "lock", timeout=0):
                if (self.path / _RECORD_FILE).exists():
                    raise Timeout(str(self.path))
                files.remove_temporary_files(self.path)
                files.remove_temporary_files(self._stage_root)
                yield
                shutil.rmtree(self._stage_root.parent)
        except Timeout as error:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or choose another --out."
            ) from error

    @contextmanager
    def measure_time(self, name: str) -> Iterator[None]:
        """Record the duration of a `with` block in `seconds[name]`."""
        start = time.perf_counter()
        yield
        self.seconds[name] = round(time.perf_counter() - start, 2)

    @property
    def scratch_directory(self) -> Path:
        """A directory for temporary files, deleted when the run finishes."""
        return self._stage_root / "scratch"

    def get_checkpoint_path(self, name: str) -> Path:
        """Return the checkpoint path of the stage `name`."""
        return self._stage_root / f"{name}.checkpoint.npz"

    def run_stage(self, name: str, write_outputs: Callable[[Path], None]) -> Path:
        """Return the directory of the stage `name`, calling `write_outputs` unless it already exists."""
        directory = self._stage_root / name
        with self.measure_time(name):
            if not directory.exists():
                with files.write_atomically(directory) as temporary_path:
                    temporary_path.mkdir()
                    write_outputs(temporary_path)
                self.get_checkpoint_path(name).unlink(missing_ok=True)
        return directory

    def copy_stage_output(self, source: Path) -> None:
        """Copy the file or directory `source` from a stage into the run, if it exists."""
        if source.is_dir():
            with self.replace_directory(source.name) as temporary_path:
                shutil.copytree(source, temporary_path)
        elif source.exists():
            with files.write_atomically(self.path / source.name) as temporary_path:
                shutil.copy(source, temporary_path)

    def merge_tensorboards(self, stages: Iterable[Path]) -> None:
        """Merge the TensorBoard directories of `stages` into that of the run."""
        with self.replace_directory("tensorboard") as temporary_path:
            temporary_path.mkdir()
            for directory in filter(Path.exists, (stage / "tensorboard" for stage in stages)):
                shutil.copytree(directory, temporary_path, dirs_exist_ok=True)

    @contextmanager
    def replace_directory(self, name: str) -> Iterator[Path]:
        """Yield a temporary path for the subdirectory `name`, replacing any from an interrupted run."""
        shutil.rmtree(self.path / name, ignore_errors=True)
        with files.write_atomically(self.path / name) as temporary_path:
            yield temporary_path

    def write_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """Write run.json, which marks the run as finished, and return its content."""
        record = {"format": RUN_FORMAT, "fingerprint": self._fingerprint, **record, "seconds": self.seconds}
        files.write_json(self.path / _RECORD_FILE, record)
        return record
