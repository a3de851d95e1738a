"""Fingerprints of a cohort's files and labels."""

from collections.abc import Sequence
from pathlib import Path

from mammo_tf.cohort.cases import Cohort
from mammo_tf.data.beam import map_files
from mammo_tf.data.cache import compute_digest, hash_file
from mammo_tf.parallel import map_in_threads
from mammo_tf.progress import track_progress

_PROGRESS_TITLE = "Checking files"


def compute_file_digests(cohort: Cohort, beam: str | None = None) -> dict[Path, str]:
    """Return the digests of the used images in `cohort` and of their existing masks, by path."""
    paths = [path for case in cohort.used for path in (case.path, *filter(Path.is_file, case.masks))]
    digests = _hash_files(paths) if beam is None else map_files(_hash_files, paths, beam, _PROGRESS_TITLE)
    return dict(zip(paths, digests, strict=True))


def _hash_files(paths: Sequence[Path]) -> list[str]:
    return list(track_progress(map_in_threads(hash_file, paths), _PROGRESS_TITLE, len(paths), keep_bar=False))


def compute_data_fingerprint(cohort: Cohort, digests: dict[Path, str]) -> str:
    """Return a hash of the file `digests`, labels and grouping of `cohort`."""
    rows = [
        (c.image, c.patient_id, c.label, c.split, c.laterality, c.spacing_mm, c.boxes, c.view, c.traits)
        for c in cohort.used
    ]
    contents = [[digests.get(path) for path in (case.path, *case.masks)] for case in cohort.used]
    excluded = [(c.image, c.patient_id, c.status) for c in cohort.cases if c.label and c.status != "used"]
    labels = cohort.build_labels()
    return compute_digest(rows, contents, excluded, labels.exams.tolist(), labels.worst_left_out.tolist())
