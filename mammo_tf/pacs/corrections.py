"""Assignment of received images to exams, including corrections of previous images."""

import functools
from collections.abc import Iterator

from mammo_tf.inference.grouping import match_identity
from mammo_tf.pacs.record import PatientExam, StoredView
from mammo_tf.reading.patient_identity import PatientIdentity

_NAME_FIELDS = ("family_name", "given_name", "middle_name")


def add_view(exams: list[PatientExam], view: StoredView) -> None:
    """Add `view` to one of `exams` or to a new one, and remove the views that it corrects."""
    source_exam = next((exam for exam in exams if any(_is_resent(old, view) for old in exam.views)), None)
    identities = {exam: _merge_identities(exam) for exam in exams}
    target = match_identity(view.patient, identities, [source_exam])
    if target is None and source_exam and _is_patient_correction(identities[source_exam], view.patient):
        target = source_exam
        for old_view in source_exam.views:
            old_view.patient, old_view.attributes_digest = view.patient, view.attributes_digest
    if target is None:
        exams.append(target := PatientExam())
    if source_exam and source_exam is not target:
        source_exam.views = [old for old in source_exam.views if not _is_resent(old, view)]
        if not any(old.is_scored for old in source_exam.views):  # the whole exam has moved to another patient
            target.at_destination = source_exam.at_destination | target.at_destination
            target.result = target.result or source_exam.result
            exams.remove(source_exam)
    same_slot_views = [old for old in target.views if _has_same_slot(old, view)]
    # A damaged or FOR PROCESSING copy must not replace a scored view.
    if view.is_scored or not any(old.is_scored for old in same_slot_views):
        target.views = [*_remove_corrected(target.views, view), view]


def _has_same_pixels(old: StoredView, new: StoredView) -> bool:
    return bool(old.prediction.identity) and old.prediction.identity == new.prediction.identity


def _is_resent(old: StoredView, new: StoredView) -> bool:
    return old.source.instance_uid == new.source.instance_uid and _has_same_pixels(old, new)


def _has_same_slot(old: StoredView, new: StoredView) -> bool:
    """Compare instance UID, side and view. Scored images without a side may show different breasts."""
    return (
        old.source.instance_uid == new.source.instance_uid
        and (old.case.laterality, old.case.view) == (new.case.laterality, new.case.view)
        and bool(new.case.laterality or not (old.is_scored and new.is_scored))
    )


def _remove_corrected(views: list[StoredView], new: StoredView) -> Iterator[StoredView]:
    """Yield the `views` that `new` does not correct. A PACS may change the UID when it corrects a side."""
    for old in views:
        is_side_correction = _has_same_pixels(old, new) and old.case.laterality != new.case.laterality
        if not (is_side_correction or _is_resent(old, new) or _has_same_slot(old, new)):
            yield old


def _merge_identities(exam: PatientExam) -> PatientIdentity:
    return functools.reduce(PatientIdentity.merge, (view.patient for view in exam.views), PatientIdentity())


def _is_patient_correction(old: PatientIdentity, new: PatientIdentity) -> bool:
    """Return whether only the name or only the birth date differs. Otherwise it is another patient."""
    return not (
        old._replace(**dict.fromkeys(_NAME_FIELDS, "")).contradicts(new)
        and old._replace(birth_date="").contradicts(new)
    )
