import numpy as np
import pytest

from mammo_tf.cohort.builder import load_cohort
from mammo_tf.cohort.cases import Labels
from mammo_tf.cohort.exams import ExamKey, Study, assign_exam_indices
from mammo_tf.evaluation.levels import aggregate_by_level, count_incomplete
from mammo_tf.labels.classes import Classes
from mammo_tf.labels.cohort_settings import CohortSettings
from mammo_tf.runs.held_out import HeldOutImages
from support import write_image, write_rows

BIRADS_SETTINGS = CohortSettings(classes={"negative": [1], "positive": [4, 5]})


@pytest.mark.parametrize(
    ("images", "exams"),
    [
        ("CC:u1,, CC:u2,,", 2),
        ("CC:u1,, MLO:u2,,", 2),
        ("CC:,a1, MLO:,a2,", 2),
        ("CC:u,,d1 MLO:u,,d2", 2),
        ("CC:,a1,d MLO:,a2,d", 2),
        ("CC:u1,,d CC:u2,,d", 2),
        ("CC:u1,,d MLO:u2,,d", 1),
        ("CC:u,a,d MLO:u,, ML:,a, LM:,,d", 1),
        ("CC:u1,a,d CC:u2,a,d", 1),
        ("CC:u1,a,d MLO:u1,a,d CC:u2,a,d MLO:u2,a,d", 2),
        ("CC:u,,d,E1,, MLO:,,,E1,,", 1),
        ("CC:,,d,,, MLO:,,,,,d", 1),
        ("CC:,, MLO:,,", 1),
        ("CC:,, MLO:,,d", 2),
    ],
)
def test_exams_are_identified_by_uid_accession_or_date(images, exams):
    pairs = (image.split(":") for image in images.split())
    placements = [ExamKey("her", Study(*study.split(",")), ("L", view)) for view, study in pairs]
    assert len(set(assign_exam_indices(placements))) == exams


def load_labels(directory, rows, in_header=None):
    """Write and load a cohort from `rows` of (patient, side, grade, date)."""
    sheet = []
    for index, (patient, side, grade, date) in enumerate(rows):
        write_image(directory / str(index), PatientID=patient, **({in_header: date} if in_header else {}))
        sheet.append({"image": index, "side": side, "birads": grade, "date": "" if in_header else date})
    return load_cohort(directory, write_rows(directory / "labels.csv", sheet), BIRADS_SETTINGS).build_labels()


@pytest.mark.parametrize("in_header", [None, "StudyDate", "AccessionNumber", "StudyInstanceUID"])
def test_a_normal_prior_exam_is_never_averaged_with_a_cancer(tmp_path, in_header):
    labels = load_labels(tmp_path, [("a", "L", 1, "20220301"), ("a", "L", 5, "20240301")], in_header)
    levels = aggregate_by_level(labels, np.array([[0.9, 0.1], [0.1, 0.9]]))
    for level in ("breast", "patient"):
        assert levels[level].probabilities[:, 1].tolist() == [0.1, 0.9]
        assert (levels[level].targets.tolist(), levels[level].patients.tolist()) == ([0, 1], [0, 0])


def test_a_patient_whose_worse_image_was_excluded_is_not_negative(tmp_path):
    grades = {"known": (1, 6), "probably": (1, 3), "ill": (5, 6), "unread": (1, ""), "well": (1, 1)}
    rows = [
        (name, side, grade, "")
        for name, side_grades in grades.items()
        for side, grade in zip("LR", side_grades, strict=True)
    ]
    labels = load_labels(tmp_path, rows)
    levels = aggregate_by_level(labels, np.full((len(labels), 2), 0.5))
    assert (len(levels["breast"].targets), sorted(levels["patient"].targets)) == (6, [0, 0, 1])
    assert count_incomplete(labels)["patient"] == {"scored_on_part": 2, "not_counted": 2}


def test_an_excluded_image_of_another_exam_leaves_the_exam_complete(tmp_path):
    labels = load_labels(tmp_path, [("a", "L", 1, "2022-03-01"), ("a", "L", 6, "2024-03-01")])
    assert count_incomplete(labels)["patient"] == {"scored_on_part": 0, "not_counted": 0}


@pytest.mark.parametrize(
    "heading", ["study_id", "Visit", "year", "scan_date", "Date of exam", "AccessionNum"]
)
def test_exams_are_identified_by_a_column_under_any_usual_heading(tmp_path, heading):
    rows = [
        {"image": write_image(tmp_path / str(n)).name, "patient": "a", "birads": 1, heading: n // 2}
        for n in range(4)
    ]
    assert (
        len(
            set(
                load_cohort(tmp_path, write_rows(tmp_path / "labels.csv", rows), BIRADS_SETTINGS)
                .build_labels()
                .exams
            )
        )
        == 2
    )


@pytest.mark.parametrize(
    ("used_side", "excluded_side", "not_counted"), [("L", "B", 1), ("B", "L", 1), ("L", "", 1), ("L", "R", 0)]
)
def test_a_breast_is_not_counted_if_a_worse_excluded_image_may_show_it(
    tmp_path, used_side, excluded_side, not_counted
):
    labels = load_labels(tmp_path, [("a", used_side, 1, ""), ("a", excluded_side, 6, "")])
    assert count_incomplete(labels)["breast"]["not_counted"] == not_counted


def test_a_compared_breast_is_not_counted_if_only_one_run_holds_its_worse_cleavage_view():
    targets, sides = np.array([0, 0, 1]), np.array(["L", "R", "B"])
    labels = Labels.from_complete_exams(Classes(("a", "b"), ordered=True), targets, 0 * targets, sides)
    images = HeldOutImages({}, labels, np.eye(2)[targets], targets, None, "maximum")
    assert count_incomplete(images.select_labels(np.array([0, 1])))["breast"]["not_counted"] == 2
