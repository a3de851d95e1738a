"""Grouping of images into exams for inference.

Dataset splitting merges records that may be of one patient. Inference merges only consistent records.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from mammo_tf.cohort.cases import Case
from mammo_tf.cohort.exams import Study, assign_exam_indices
from mammo_tf.labels.classes import normalize_text
from mammo_tf.labels.identifiers import to_id_key
from mammo_tf.reading.patient_identity import PatientIdentity

Candidate = TypeVar("Candidate")


@dataclass(eq=False)
class _Patient:
    identity: PatientIdentity
    study_uids: set[str] = field(default_factory=set)


def _get_identity(case: Case) -> PatientIdentity:
    """Return the header's identity, without its patient id if the sheet gives an unrelated id."""
    identity = case.header.patient
    is_same_id = to_id_key(identity.patient_id) == to_id_key(case.patient_id)
    return identity if is_same_id else identity._replace(patient_id="")


def _get_study_id(case: Case) -> str:
    study = case.study
    return study.uid or study.sheet_uid or study.accession or study.sheet_accession


def is_unattributed(case: Case) -> bool:
    """Return whether `case` is a damaged file that names neither a patient nor a study."""
    return case.shows_breast and case.failed and not (case.patient_id or _get_study_id(case))


def match_identity(
    identity: PatientIdentity, candidates: Mapping[Candidate, PatientIdentity], preferred: Collection[object]
) -> Candidate | None:
    """Return the candidate that is consistent with `identity`, or None if there is no single best one.

    An equal identity takes precedence, and then membership in `preferred`.
    """
    consistent = [candidate for candidate, other in candidates.items() if not other.contradicts(identity)]
    equal = [candidate for candidate in consistent if candidates[candidate] == identity]
    matches = equal or [candidate for candidate in consistent if candidate in preferred] or consistent
    return matches[0] if len(matches) == 1 else None


def _assign_patients(cases: Sequence[Case]) -> list[_Patient]:
    """Return the patient of each case. Without a patient id, a study or else a file is its own patient."""
    keys = [normalize_text(case.patient_id) or ("study", _get_study_id(case) or case.path) for case in cases]
    records = [(key, _get_identity(case), case.study.uid) for key, case in zip(keys, cases, strict=True)]
    patients_by_id: dict[Hashable, list[_Patient]] = defaultdict(list)
    patient_by_record: dict[Hashable, _Patient] = {}
    # Complete identities come first, so that an incomplete one cannot link two that contradict.
    for record in sorted(dict.fromkeys(records), key=lambda record: record[1].count("")):
        key, identity, study_uid = record
        candidates = {candidate: candidate.identity for candidate in patients_by_id[key]}
        same_study = [candidate for candidate in candidates if study_uid in candidate.study_uids]
        if (patient := match_identity(identity, candidates, same_study)) is None:
            patients_by_id[key].append(patient := _Patient(identity))
        patient_by_record[record] = patient
        patient.identity = patient.identity.merge(identity)
        patient.study_uids.update(filter(None, [study_uid]))
    return [patient_by_record[record] for record in records]


def group_exams(cases: Sequence[Case]) -> list[list[Case]]:
    """Return the cases of each exam, without unattributed files and files that show no breast."""
    cases = [case for case in cases if case.shows_breast and not is_unattributed(case)]
    cases_by_patient: dict[_Patient, list[Case]] = defaultdict(list)
    for case, patient in zip(cases, _assign_patients(cases), strict=True):
        cases_by_patient[patient].append(case)
    return [exam for patient_cases in cases_by_patient.values() for exam in _split_exams(patient_cases)]


def _split_exams(patient_cases: list[Case]) -> Iterator[list[Case]]:
    """Split one patient's cases into exams. An unscored file without study data joins every exam."""
    exams: dict[int, list[Case]] = defaultdict(list)
    exam_indices = assign_exam_indices([case.get_exam_key("")._replace(patient="") for case in patient_cases])
    for case, index in zip(patient_cases, exam_indices, strict=True):
        exams[index].append(case)
    identified_exams, unassigned_cases = [], []
    for exam in exams.values():
        if any(case.status == "used" or any(case.study) for case in exam):
            identified_exams.append(exam)
        else:
            unassigned_cases += exam
    return (exam + unassigned_cases for exam in identified_exams or [[]])


def attribute_damaged_files(cases: Sequence[Case]) -> None:
    """Assign each unattributed file to the patient of its nearest directory, if that has only one."""
    if not (damaged_cases := list(filter(is_unattributed, cases))):
        return
    attributed_cases = [c for c in cases if c.patient_id or (c.shows_breast and not is_unattributed(c))]
    exams_by_directory: dict[Path, dict[tuple[_Patient, Study], Case]] = defaultdict(dict)
    for case, patient in zip(attributed_cases, _assign_patients(attributed_cases), strict=True):
        for directory in case.path.absolute().parents:
            exams_by_directory[directory][patient, case.study] = case
    for case in damaged_cases:
        nearest_exams = next(filter(None, map(exams_by_directory.get, case.path.absolute().parents)), {})
        if len({patient for patient, _ in nearest_exams}) == 1:
            neighbour = next(iter(nearest_exams.values()))
            case.patient_id = neighbour.patient_id
            case.header = replace(case.header, patient=neighbour.header.patient)
            if len(nearest_exams) == 1 and not any(case.study):
                case.study = neighbour.study
