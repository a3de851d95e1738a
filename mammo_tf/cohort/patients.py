"""Patient id validation and grouping. A wrong id leaks a patient between the training and test sets."""

import re
from collections import defaultdict
from collections.abc import Callable

from mammo_tf.cohort.cases import Case
from mammo_tf.labels.classes import normalize_text
from mammo_tf.labels.identifiers import find_rounded_ids, get_first_valid_id, to_id_key

_SIDE_OR_VIEW = re.compile(r"\d.*[_ -](left|right|[lr]?(cc|mlo))($|[_ -])")
# These occur by chance in hashes and check letters, so they count only if most ids have one.
_WEAK_SIDE_OR_VIEW = re.compile(r"(?<![a-z])(left|right|[lr]?(cc|mlo)|(?<=.)[lr]$)(?![a-z])")
_MAX_SINGLE_ID_IMAGES = 6
_MAX_IDS_PER_PATIENT = 40  # ten exams of four views, if each image has its own id
_PATIENT_ID_HINT = (
    "Give each patient's id in a column patient_id, "
    "or pass --independent-images if no two images are of one patient."
)


def find_id_problems(cases: list[Case], *, allow_single_id: bool = False) -> list[tuple[str, list[Case]]]:
    """Return each kind of invalid patient id, as a description and the affected `cases`."""
    ids = {to_id_key(case.patient_id) for case in cases}
    matches = (_WEAK_SIDE_OR_VIEW.search(normalize_text(case.patient_id)) for case in cases)
    tokens = [match[0] for match in matches if match]
    pattern = _WEAK_SIDE_OR_VIEW if len(tokens) > len(cases) / 2 and len(set(tokens)) > 1 else _SIDE_OR_VIEW
    side_cases = [case for case in cases if pattern.search(normalize_text(case.patient_id))]
    is_single_id = len(ids) == 1 and len(cases) > _MAX_SINGLE_ID_IMAGES and not allow_single_id
    rounded_ids = find_rounded_ids(case.patient_id for case in cases)
    return [
        ("have no patient id, or a placeholder", [case for case in cases if not case.patient_id]),
        ("have a patient id that a spreadsheet rounded", [c for c in cases if c.patient_id in rounded_ids]),
        ("have a patient id that names a side or a view", side_cases),
        ("all have the same patient id", cases if is_single_id else []),
    ]


def resolve_patient_ids(cases: list[Case], *, independent: bool) -> list[str]:
    """Validate the patient ids and return their problems. If `independent`, replace invalid ids instead."""
    for problem, invalid_cases in find_id_problems(cases):
        if invalid_cases and not independent:
            example = f"{invalid_cases[0].image}: {invalid_cases[0].patient_id!r}"
            return [f"{len(invalid_cases)} images {problem} ({example}). {_PATIENT_ID_HINT}"]
        for case in invalid_cases:
            case.patient_id = case.image
    return []


def get_header_key(case: Case) -> str:
    """Return the normalized patient id in the header of `case`, or "" if it is a placeholder."""
    return to_id_key(get_first_valid_id(case.header.patient_id))


def group_cases_by(cases: list[Case], key: Callable[[Case], str]) -> tuple[list[list[Case]], set[str]]:
    """Return the groups of `cases` that share a value of `key` and have several patient ids.

    A value that very many ids share is an anonymiser's placeholder. Those values are the second result.
    """
    groups = defaultdict(list)
    for case in cases:
        if case.patient_id and (value := key(case)):
            groups[value].append(case)

    def count_ids(members: list[Case]) -> int:
        return len({to_id_key(case.patient_id) for case in members})

    max_ids = min(max(count_ids(cases) / 2, 2), _MAX_IDS_PER_PATIENT)
    placeholders = {value for value, group in groups.items() if count_ids(group) > max_ids}
    return [group for group in groups.values() if 1 < count_ids(group) <= max_ids], placeholders
