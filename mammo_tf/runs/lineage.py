"""The patients that a model was trained on. Stored in its run, but not in its shareable export."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.cohort.patients import get_header_key
from mammo_tf.cohort.pretraining import find_pretraining_roles
from mammo_tf.data.cache import Cache, hash_file
from mammo_tf.errors import InputError
from mammo_tf.files import OWNER_ONLY_MODE, write_atomically, write_json, write_text
from mammo_tf.labels.identifiers import to_id_key
from mammo_tf.models.backbones import get_backbone
from mammo_tf.reading.perceptual_hash import find_copy_indices
from mammo_tf.runs import migration
from mammo_tf.serving.versions import CARD_FILE

TRAINING_PATIENT_REASON = "the model was trained or calibrated on this patient"
_PATIENTS_FILE = "trained_on.json"
_HASHES_FILE = "trained_on.npy"


def _map_header_ids(cohort: Cohort) -> dict[str, str]:
    """Map each header id to its patient, omitting ids that an anonymiser assigned to several patients."""
    patients = defaultdict(set)
    for case in cohort.used:
        patients[get_header_key(case)].add(cohort.get_patient_key(case))
    return {key: matches.pop() for key, matches in patients.items() if key and len(matches) == 1}


@dataclass(frozen=True)
class TrainingPatients:
    """The ids, image digests and perceptual hashes of the patients that a model was trained on."""

    patients: frozenset[str] = frozenset()
    image_digests: frozenset[str] = frozenset()
    perceptual_hashes: frozenset[bytes] = frozenset()
    pretrained_backbones: frozenset[str] = frozenset()
    """The backbones whose public pretraining patients are included."""
    is_incomplete: bool = False
    """Whether some patients are unknown because the model's training run was not found."""

    @classmethod
    def from_cohort(cls, cohort: Cohort, rows: Iterable[int]) -> Self:
        """Collect the patients of `rows`, with all their ids from the sheet and the headers."""
        used_cases = cohort.used
        patients = {cohort.get_patient_key(used_cases[row]) for row in rows}
        cases = [case for case in cohort.cases if cohort.get_patient_key(case) in patients]
        ids = {to_id_key(case.patient_id) for case in cases}
        ids |= {key for key, patient in _map_header_ids(cohort).items() if patient in patients}
        hashes = frozenset(case.perceptual_hash for case in cases) - {b""}
        return cls(frozenset(ids), frozenset(case.identity for case in cases) - {""}, hashes)

    @classmethod
    def read(cls, run: Path) -> Self:
        """Load the training patients from the directory `run`."""
        try:
            content = migration.read_json(run / _PATIENTS_FILE)
            hashes = migration.read_hashes(run / _HASHES_FILE)
            patients, image_digests = frozenset(content["patients"]), frozenset(content["pictures"])
            return cls(
                patients, image_digests, hashes, frozenset(content["backbones"]), content["incomplete"]
            )
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"{run} is not a finished run of `train`: it has no valid {_PATIENTS_FILE}."
            ) from error

    def write(self, run: Path) -> None:
        """Save the training patients to the directory `run`."""
        content = {"patients": sorted(self.patients), "pictures": sorted(self.image_digests)}
        content["backbones"] = sorted(self.pretrained_backbones)
        write_json(run / _PATIENTS_FILE, content | {"incomplete": self.is_incomplete})
        with write_atomically(run / _HASHES_FILE) as path:
            np.save(path, [np.frombuffer(value, np.int8) for value in sorted(self.perceptual_hashes)])

    def __or__(self, other: "TrainingPatients") -> "TrainingPatients":
        return TrainingPatients(
            self.patients | other.patients,
            self.image_digests | other.image_digests,
            self.perceptual_hashes | other.perceptual_hashes,
            self.pretrained_backbones | other.pretrained_backbones,
            self.is_incomplete or other.is_incomplete,
        )

    def _find_near_duplicates(self, cases: list[Case]) -> list[Case]:
        hashed_cases = [case for case in cases if case.perceptual_hash]
        hashes = [case.perceptual_hash for case in hashed_cases]
        return [hashed_cases[index] for index in find_copy_indices(hashes, sorted(self.perceptual_hashes))]

    def _find_pretraining_patients(self, cohort: Cohort) -> set[str]:
        files = (get_backbone(name).pretraining_patients for name in self.pretrained_backbones)
        return {patient for file in files for patient in find_pretraining_roles(cohort, file)}

    def exclude_from(self, cohort: Cohort) -> int:
        """Exclude these patients from `cohort`, matched by id or image, and return their count."""
        return self._exclude_patients(cohort, self._find_pretraining_patients(cohort))

    def _exclude_patients(self, cohort: Cohort, pretraining_patients: set[str]) -> int:
        ids = frozenset() if cohort.new_patients else self.patients
        cases = [c for c in cohort.used if c.identity in self.image_digests or to_id_key(c.patient_id) in ids]
        known_patients = {patient for key, patient in _map_header_ids(cohort).items() if key in ids}
        known_patients |= set(map(cohort.get_patient_key, cases + self._find_near_duplicates(cohort.used)))
        known_patients |= pretraining_patients
        for case in cohort.used:
            if cohort.get_patient_key(case) in known_patients:
                case.exclude("excluded", TRAINING_PATIENT_REASON)
        return len(known_patients)

    def keep_new_patients(self, cohort: Cohort) -> int:
        """Exclude as `exclude_from` does, and raise InputError if no patient remains in `cohort`."""
        patients = set(map(cohort.get_patient_key, cohort.used))
        pretraining_patients = self._find_pretraining_patients(cohort)
        if patients and patients <= pretraining_patients:
            raise InputError(
                "The model's lesion network was pretrained on every one of these patients, so metrics on "
                "them would be optimistic. Use other patients, or a model that was trained with "
                "--set network.backbone=densenet121."
            )
        excluded_count = self._exclude_patients(cohort, pretraining_patients)
        if not cohort.used:
            raise InputError(
                "The model was trained on every one of these patients, and new ones are needed. "
                "If they are other patients whose ids happen to be the same, add --new-patients."
            )
        return excluded_count


def _get_pointer_path(version: Path) -> Path:
    return Cache.get_root_directory() / "runs" / hash_file(version / CARD_FILE)


def register_run(run: Path) -> None:
    """Record the path of `run` in the user cache, so that `find_run` needs no path in the export."""
    pointer_path = _get_pointer_path(run / "model")
    with contextlib.suppress(OSError):
        pointer_path.parent.mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
        write_text(pointer_path, json.dumps(str(run.resolve())))


def is_run_of(run: Path, version: Path) -> bool:
    """Return whether `run` produced the exported `version`."""
    card = run / "model" / CARD_FILE
    with contextlib.suppress(OSError):
        return card.read_bytes() == (version / CARD_FILE).read_bytes()
    return False


def find_run(version: Path, sibling_run: Path) -> Path | None:
    """Find the run of `version` via the cache, near the export, in ./runs or beside `sibling_run`."""
    version, pointer_path = version.resolve(), _get_pointer_path(version)
    candidates = [Path(json.loads(pointer_path.read_bytes()))] if pointer_path.is_file() else []
    candidates.append(version.parent)
    for directory in (Path("runs"), sibling_run.resolve().parent, *version.parents[1:2]):
        candidates += sorted(directory.glob("*"))
    return next((run for run in candidates if is_run_of(run, version)), None)
