"""Identifies the public patients in a backbone's pretraining data, by image and by file name."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.reading.keypoint_matching import find_matching_pairs
from mammo_tf.reading.keypoints import KEYPOINT_DTYPE, Keypoints
from mammo_tf.reading.perceptual_hash import GRID_SIDE, MIN_CORRELATION, unpack_grids, unpack_keypoints

PRETRAINED_REASON = "the lesion network was pretrained on this patient"
_SIGNATURE_BITS = 1024
_BATCH_SIZE = 1024
_CBIS_DDSM = re.compile(r"(?<!\d)(\d{5})_(?:LEFT|RIGHT)_(?:CC|MLO)")
_CDD_CESM = re.compile(r"(?<![A-Z\d])(P\d+)_[LR]_(?:DM|CM)_(?:CC|MLO)")


@functools.cache
def _get_hyperplanes() -> NDArray[np.float32]:
    # Unlike a Generator, RandomState gives the same numbers in every version of NumPy.
    return np.random.RandomState(0).standard_normal((GRID_SIDE**2, _SIGNATURE_BITS)).astype(np.float32)


def _compute_signatures(grids: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Compute the SimHash of perceptual hash `grids`. It preserves correlation and is not invertible."""
    return np.asarray(grids.reshape(len(grids), -1).astype(np.float32) @ _get_hyperplanes() > 0)


def write_patients(path: Path, images: Sequence[tuple[str, bytes]], roles: dict[str, str]) -> None:
    """Write the patient id and hash signature of each of `images`, and the patients' `roles`, to `path`."""
    patients, hashes = zip(*images, strict=True)
    metadata = json.dumps({"patients": patients, "roles": roles})
    tensors = {
        "signatures": np.packbits(_compute_signatures(unpack_grids(hashes)), axis=1),
        "keypoints": unpack_keypoints(hashes).view(np.uint8),
    }
    save_file(tensors, path, {"json": metadata})


@functools.cache
def _load_keypoints(patients_file: Path) -> Keypoints:
    with safe_open(patients_file, "numpy") as file:
        return np.asarray(file.get_tensor("keypoints")).view(KEYPOINT_DTYPE)


@functools.cache
def _load_patients(patients_file: Path) -> tuple[NDArray[np.float32], list[str], dict[str, str]]:
    with safe_open(patients_file, "numpy") as file:
        metadata = json.loads(file.metadata()["json"])
        signs = 2 * np.unpackbits(file.get_tensor("signatures"), axis=1).astype(np.float32) - 1
    return np.asarray(signs, np.float32), metadata["patients"], metadata["roles"]


def _match_by_image(cases: Sequence[Case], patients_file: Path) -> list[tuple[Case, str]]:
    signatures, patients, _ = _load_patients(patients_file)
    min_agreement = _SIGNATURE_BITS * (1 - 2 * np.arccos(MIN_CORRELATION) / np.pi)
    hashed_cases, matches = [case for case in cases if case.perceptual_hash], []
    for start in range(0, len(hashed_cases), _BATCH_SIZE):
        batch = hashed_cases[start : start + _BATCH_SIZE]
        grids = unpack_grids([case.perceptual_hash for case in batch])
        for variant in (grids, grids[..., ::-1]):
            agreement = np.abs((2 * _compute_signatures(variant).astype(np.float32) - 1) @ signatures.T)
            matches += [
                (batch[row], patients[column]) for row, column in np.argwhere(agreement >= min_agreement)
            ]
    if hashed_cases:
        keypoints = unpack_keypoints([case.perceptual_hash for case in hashed_cases])
        pairs = find_matching_pairs(keypoints, _load_keypoints(patients_file))
        matches += [(hashed_cases[row], patients[column]) for row, column in pairs]
    return matches


def _parse_public_id(case: Case) -> str:
    """Return the CBIS-DDSM or CDD-CESM patient id if `case` follows their naming scheme, or else ""."""
    text = f"{case.image} {case.header.patient_id} {case.patient_id}".upper()
    if (match := _CBIS_DDSM.search(text)) and f"P_{match[1]}" in text:
        return f"P_{match[1]}"
    return match[1] if (match := _CDD_CESM.search(text)) else ""


def find_pretraining_roles(cohort: Cohort, patients_file: Path | None) -> dict[str, str]:
    """Map the key of each patient of `cohort` who is in `patients_file` to "training" or "validation".

    Images are compared only for cases that have been decoded.
    """
    if patients_file is None:
        return {}
    cases, roles = cohort.used, _load_patients(patients_file)[2]
    matches = _match_by_image(cases, patients_file)
    if not cohort.new_patients:
        matches += [(case, _parse_public_id(case)) for case in cases]
        # A bare id may collide with a hospital's, so match ids only if the cohort uses the public set's ids.
        if any(case.patient_id.upper() == patient for case, patient in matches):
            matches += [(case, case.patient_id.upper()) for case in cases]
    patient_roles = [
        (cohort.get_patient_key(case), roles[patient]) for case, patient in matches if patient in roles
    ]
    return dict(sorted(patient_roles, reverse=True))  # "training" sorts last and takes precedence


def mark_pretraining_cases(cohort: Cohort, patients_file: Path | None) -> None:
    """Set `pretraining_role` so that no split holds these patients out, and exclude their test cases."""
    roles = find_pretraining_roles(cohort, patients_file)
    for case in cohort.used:
        case.pretraining_role = roles.get(cohort.get_patient_key(case), "")
        if case.pretraining_role and case.split == "test":
            case.exclude("excluded", PRETRAINED_REASON)


def get_pretraining_warnings(cohort: Cohort) -> list[str]:
    """Return a warning if `mark_pretraining_cases` marked any patient of `cohort`."""
    count = len({cohort.get_patient_key(case) for case in cohort.cases if case.pretraining_role})
    warning = f"The lesion network was pretrained on {count} of these patients, so they are never held out."
    return [warning] if count else []
