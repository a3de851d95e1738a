"""The listener's spool: one directory per exam, from which processing resumes after a crash.

An exam directory contains received images, undelivered results and a record. Replacing the record
commits a step; obsolete files are deleted afterwards.
"""

import contextlib
import hashlib
import json
import secrets
import shutil
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout
from pydicom import Dataset

from mammo_tf.errors import InputError
from mammo_tf.files import OWNER_ONLY_MODE, open_private_file, remove_temporary_files, sync_directory
from mammo_tf.pacs.migration import FORMAT_1_OUTBOX, migrate_exam
from mammo_tf.pacs.ownership import OwnershipIndex
from mammo_tf.pacs.record import RECORD_NAME, Record
from mammo_tf.pacs.results import save_dicom
from mammo_tf.pacs.service_log import log_line

RETENTION_DAYS = 7
OVERSIZED_SUFFIX = ".oversized.dcm"
"""The file name suffix of an oversized image, of which only the header is stored."""
_MARKER_FILE, _SECRET_FILE, _EXPIRY_FILE = ".mammo-tf-spool", ".secret", ".expired"
_IMAGE_GLOB, _RESULT_GLOB = "image-*.dcm", "mammo-tf-*.dcm"
_RESERVE_BYTES = 32 * 2**20  # for results: images are deleted only after their results are saved


class ExamDirectory:
    """The files of one Patient ID and study. One thread processes them while others may add images."""

    def __init__(self, path: Path, secret: bytes) -> None:
        self.path, self.secret = path, secret

    def list_images(self) -> list[Path]:
        """Return the paths of the unscored images, in order of arrival."""
        return sorted(self.path.glob(_IMAGE_GLOB))

    def open_record(self) -> Record:
        """Read the record, and finish a commit that a crash has interrupted."""
        try:
            migrate_exam(self.path, self.secret)
            record = Record.model_validate_json((self.path / RECORD_NAME).read_bytes())
        except FileNotFoundError:
            record = Record(expired_key=self._find_expired_key())
        except ValueError:
            log_line(f"{self.path.name}: its record is damaged, so a new result lacks the earlier views.")
            record = Record(expired_key="unknown")
            self.commit(record)
            (self.path / FORMAT_1_OUTBOX).unlink(missing_ok=True)
        self._remove_obsolete_files(record)
        return record

    def commit(self, record: Record, objects: Mapping[str, Dataset] | None = None) -> None:
        """Save `record` and the new `objects`, which are stored so that a retry sends identical ones."""
        for name, dicom in (objects or {}).items():
            save_dicom(dicom, self.path / name)
        record.save(self.path)
        self._remove_obsolete_files(record)

    def _remove_obsolete_files(self, record: Record) -> None:
        pending = {name for exam in record.exams for name in exam.delivery.pending}
        for path in self.list_images():
            if path.name in record.scored_images:
                path.unlink()
        for path in self.path.glob(_RESULT_GLOB):
            if path.name not in pending:
                path.unlink()

    def _find_expired_key(self) -> str:
        if not (path := self.path.parent / _EXPIRY_FILE).exists():
            return ""
        with path.open() as lines:
            keys = [line.partition(" ")[2].strip() for line in lines if line.startswith(self.path.name)]
        return keys[-1] if keys else ""

    @property
    def has_work(self) -> bool:
        """Whether any image or result is pending."""
        return any(any(self.path.glob(pattern)) for pattern in (_IMAGE_GLOB, _RESULT_GLOB, FORMAT_1_OUTBOX))


class Spool:
    """The root directory of all exams, locked by one listener at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._exam_lock = directory.absolute(), threading.Lock()
        if directory.is_file():
            raise InputError(f"--spool must be a directory, but {directory} is a file.")
        directory.mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
        names = {path.name for path in directory.iterdir()} - {"lost+found"}
        if names and _MARKER_FILE not in names:
            raise InputError(f"{directory} holds other files. --spool must be a new or empty directory.")
        (directory / _MARKER_FILE).touch(0o600)
        self._lock = FileLock(directory / ".lock", mode=0o600, thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another listener is using the spool {directory}.") from None
        self._secret = self._load_secret()
        for orphan_path in self._directory.glob(_IMAGE_GLOB):
            orphan_path.unlink()
        for subdirectory in (self._directory, *(exam.path for exam in self.list_exams())):
            remove_temporary_files(subdirectory)
        OwnershipIndex(self._directory).remove_temporary_files()

    def _load_secret(self) -> bytes:
        """Return the HMAC key for the records' digests, creating it on first use."""
        if not (path := self._directory / _SECRET_FILE).exists():
            with open_private_file(path) as stream:
                stream.write(secrets.token_bytes(32))
        return path.read_bytes()

    def close(self) -> None:
        """Release the spool's lock."""
        self._lock.release()

    def get_exam(self, path: Path) -> ExamDirectory:
        """Return the exam at a `path` returned by `get_exam_path`."""
        return ExamDirectory(path, self._secret)

    def list_exams(self) -> list[ExamDirectory]:
        """Return all exams, least recently modified first."""
        paths = sorted(self._directory.glob("exam-*"), key=lambda path: path.stat().st_mtime)
        return list(map(self.get_exam, paths))

    def make_image_path(self) -> Path:
        """Return a temporary image path. The next start deletes the file unless `add_image` moved it."""
        return self._directory / _IMAGE_GLOB.replace("*", f"{time.time_ns():020d}-{uuid.uuid4().hex}")

    def require_free_space(self, byte_count: int) -> None:
        """Raise an OSError unless `byte_count` more bytes leave room for results."""
        if shutil.disk_usage(self._directory).free < byte_count + _RESERVE_BYTES:
            raise OSError("the spool's disk is full")

    def get_exam_path(self, patient_id: str, study_uid: str) -> Path:
        """Return an exam's directory, which may not exist. Its name is a hash, as a UID can be any text."""
        digest = hashlib.sha256(json.dumps([patient_id, study_uid]).encode()).hexdigest()
        return self._directory / f"exam-{digest[:24]}"

    def add_image(self, image: Path, directory: Path, *, is_oversized: bool = False) -> None:
        """Move the file `image` to the exam `directory`, which is created if necessary."""
        with self._exam_lock:
            directory.mkdir(OWNER_ONLY_MODE, exist_ok=True)
            image.replace(directory / (image.stem + OVERSIZED_SUFFIX if is_oversized else image.name))
        sync_directory(directory)
        sync_directory(self._directory)

    def purge_expired_exams(self) -> None:
        """Delete the exams that have no pending work and were not modified for RETENTION_DAYS."""
        for exam in self.list_exams():
            with self._exam_lock, contextlib.suppress(OSError):  # such as a full disk; the next call retries
                if time.time() - exam.path.stat().st_mtime > RETENTION_DAYS * 86_400 and not exam.has_work:
                    self._record_expiry(exam)
                    shutil.rmtree(exam.path)
        with contextlib.suppress(OSError):
            OwnershipIndex(self._directory).remove_expired()

    def _record_expiry(self, exam: ExamDirectory) -> None:
        """Append the latest result key of `exam` to the expiry file, so that UIDs are never reused."""
        if keys := [entry.result.key for entry in exam.open_record().exams if entry.result]:
            (path := self._directory / _EXPIRY_FILE).touch(0o600)
            with path.open("a") as file:
                file.write(f"{exam.path.name} {keys[-1]}\n")
