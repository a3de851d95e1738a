"""Tracking of instances that move between exams when a PACS corrects a Patient ID or Study Instance UID."""

import hashlib
from pathlib import Path

from mammo_tf.files import OWNER_ONLY_MODE, open_private_file, remove_temporary_files
from mammo_tf.pacs.record import StoredView


class OwnershipIndex:
    """An index with one file per scored instance, holding its latest path as EXAM_DIRECTORY/IMAGE_FILE.

    Only the thread that scores an exam modifies its record, so the index is read during scoring.
    """

    def __init__(self, spool_directory: Path) -> None:
        self._directory = spool_directory / ".owners"

    def claim_view(self, view: StoredView) -> str:
        """Assign `view` to the exam in which it arrived. Return the name of any other exam that had it."""
        exam_name, image_name = view.case.path.parent.name, view.case.path.name
        previous_exam, previous_image = self._read_owner(view)
        if image_name < previous_image:  # names sort by arrival, and a backlog is scored in any order
            return ""
        self._directory.mkdir(OWNER_ONLY_MODE, exist_ok=True)
        with open_private_file(self._get_path(view)) as stream:
            stream.write(f"{exam_name}/{image_name}".encode())
        return previous_exam if previous_exam != exam_name else ""

    def has_moved(self, view: StoredView) -> bool:
        """Return whether the instance of `view` has since arrived in another exam."""
        return self._read_owner(view)[0] not in ("", view.case.path.parent.name)

    def remove_temporary_files(self) -> None:
        """Delete the temporary files left by a killed listener."""
        if self._directory.is_dir():
            remove_temporary_files(self._directory)

    def remove_expired(self) -> None:
        """Delete the entries of exams that no longer exist."""
        for path in self._directory.glob("view-*"):
            if not (self._directory.parent / path.read_text().partition("/")[0]).exists():
                path.unlink()

    def _get_path(self, view: StoredView) -> Path:
        digest = hashlib.sha256(
            repr((view.source.instance_uid, view.prediction.identity)).encode()
        ).hexdigest()
        return self._directory / f"view-{digest[:32]}"

    def _read_owner(self, view: StoredView) -> tuple[str, str]:
        try:
            exam_name, _, image_name = self._get_path(view).read_text().partition("/")
        except FileNotFoundError:
            return "", ""
        return exam_name, image_name
