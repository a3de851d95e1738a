"""Groups a patient's images into exams by study UID, accession and date."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Study(NamedTuple):
    """Exam identifiers of an image, from the header and the sheet. Unknown fields are empty."""

    uid: str = ""
    accession: str = ""
    date: str = ""
    sheet_uid: str = ""
    sheet_accession: str = ""
    sheet_date: str = ""

    def get_identifiers(self) -> list[tuple[str, str]]:
        """Return a (kind, value) pair for each non-empty field, from either the header or the sheet."""
        fields = zip(self._fields, self, strict=True)
        return [(field.removeprefix("sheet_"), value) for field, value in fields if value]


class ExamKey(NamedTuple):
    """The attributes that assign one image to an exam."""

    patient: Hashable
    study: Study
    view: tuple[str, str] | None
    """Laterality and view, or None for an image that is not scored."""


@dataclass
class _Exam:
    index: int
    study: Study = field(default_factory=Study)
    views: set[tuple[str, str]] = field(default_factory=set)

    def is_compatible(self, study: Study, views: list[tuple[str, str]]) -> bool:
        """Return whether the `views` of `study`, which shares an identifier with this exam, belong to it.

        Some anonymisers give each image its own study UID. A different UID thus means a different exam only
        if a view repeats, except for a single image with this exam's accession, which is a retake.
        """
        uid_differs, *conflicts = (a and b and a != b for a, b in zip(self.study, study, strict=True))
        is_retake = len(views) == 1 and study.accession and study.accession == self.study.accession
        return not any(conflicts) and not (uid_differs and self.views.intersection(views) and not is_retake)

    def add_images(self, study: Study, views: list[tuple[str, str]]) -> None:
        self.study = Study(*(current or new for current, new in zip(self.study, study, strict=True)))
        self.views.update(views)


def assign_exam_indices(images: Sequence[ExamKey]) -> list[int]:
    """Return the exam index of each of `images`.

    Images of a patient share an exam if they share a study UID, an accession or a date, and differ in
    neither accession nor date. Images with none of the three identifiers form one separate exam.
    """
    views: dict[tuple[Hashable, Study], list[tuple[str, str]]] = defaultdict(list)
    for patient, study, view in images:
        views[patient, study].extend([view] if view else [])
    latest_exams: dict[Hashable, _Exam] = {}
    indices: dict[Hashable, int] = {}
    for patient, study in sorted(views, key=lambda key: key[1].count("")):
        keys = [(patient, *identifier) for identifier in study.get_identifiers()]
        study_views = views[patient, study]
        candidates = (latest_exams[key] for key in keys if key in latest_exams)
        exam = next((e for e in candidates if e.is_compatible(study, study_views)), _Exam(len(indices)))
        exam.add_images(study, study_views)
        latest_exams |= dict.fromkeys(keys, exam)
        indices[patient, study] = exam.index
    return [indices[patient, study] for patient, study, _ in images]
