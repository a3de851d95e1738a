import os

import pytest

from exams import BIRTH_DATE, find_items, get_outcome, get_score
from mammo_tf.reading.in_memory import read_in_memory_image
from mammo_tf.reading.patient_identity import PatientIdentity

from .harness import (
    FakeModel,
    get_description,
    get_marked_views,
    get_predecessor,
    make_exam,
    make_image,
    send,
)

OTHER_PATIENT = {"PatientName": "Other^Woman", "PatientBirthDate": "19610101"}


def count_views(report):
    return len(find_items(report, "Image Library")[0].ContentSequence)


def expire_records(site):
    for directory in site.spool.glob("exam-*"):
        os.utime(directory, (0, 0))
    site.listener._spool.purge_expired_exams()
    assert not list(site.spool.glob("exam-*"))


@pytest.mark.parametrize(("other_view", "is_late"), [("RCC", False), ("LMLO", True)])
def test_two_views_under_one_instance_uid_both_count(site, other_view, is_late):
    cancer = make_image("LCC", 0.9)
    other_image = make_image(other_view, SOPInstanceUID=cancer.SOPInstanceUID)
    reports = (
        site.process(cancer) + site.process(other_image) if is_late else site.process(cancer, other_image)
    )
    assert count_views(reports[-1]) == 2
    assert get_marked_views(reports[-1]) == [("L", cancer.SOPInstanceUID)]
    assert "share an instance UID" in get_description(reports[-1])


@pytest.mark.parametrize("expires", [False, True])
def test_a_reverted_correction_gets_new_uids(site, pacs, expires):
    reports = []
    for image_score in (0.9, 0.1, 0.9):
        reports += site.process(make_image("LCC", image_score))
        if expires:
            expire_records(site)
    assert list(map(get_score, reports)) == pytest.approx([0.9, 0.1, 0.9])
    assert len({dicom.SOPInstanceUID for dicom in pacs.stored}) == 9
    if not expires:
        assert list(map(get_predecessor, reports[1:])) == [dicom.SOPInstanceUID for dicom in reports[:2]]
        assert site.process(make_image("LCC", 0.9)) == []


def test_an_unchanged_exam_keeps_its_uids_after_its_record_has_expired(site):
    (first,) = site.process(make_image("LCC"))
    expire_records(site)
    assert site.process(make_image("LCC"))[0].SOPInstanceUID == first.SOPInstanceUID


@pytest.mark.parametrize(
    ("tags", "views"),
    [
        ({"PatientName": "Muster^Zoë"}, ["RCC"]),
        ({"PatientBirthDate": "19570302"}, ["RCC"]),
        ({"AccessionNumber": "A2"}, ["RCC"]),
        (OTHER_PATIENT, ["RCC", "LCC"]),
    ],
)
def test_corrected_attributes_make_a_new_result_of_all_views(site, tags, views):
    (first,) = site.process(*make_exam({"LCC": 0.9}, ["RCC", "LCC"]))
    (second,) = site.process(*make_exam({"LCC": 0.9}, views, **tags))
    assert {keyword: second.get(keyword) for keyword in tags} == tags
    assert (count_views(second), get_score(second)) == (2, pytest.approx(0.9))
    assert get_predecessor(second) == first.SOPInstanceUID != second.SOPInstanceUID
    assert site.process(*make_exam({"LCC": 0.9}, views, **tags)) == []


def test_an_image_that_moves_to_another_patient_moves_no_other_view(site):
    site.process(*make_exam({"LCC": 0.9}, ["RCC", "LCC"]))
    (report,) = site.process(make_image("RCC", **OTHER_PATIENT))
    assert (report.PatientName, count_views(report), get_marked_views(report)) == ("Other^Woman", 1, [])
    assert "PredecessorDocumentsSequence" not in report
    assert "an image has moved to another patient" in site.read_log()


def test_an_image_that_moves_to_another_id_leaves_the_next_result_of_its_former_exam(site):
    (first,) = site.process(*make_exam({"LCC": 0.9}, ["RCC", "LCC"]))
    (moved,) = site.process(make_image("LCC", 0.9, PatientID="P2"))
    assert (count_views(moved), get_score(moved)) == (1, pytest.approx(0.9))
    assert "an image has moved here from exam-" in site.read_log()
    (second,) = site.process(make_image("RCC"))
    assert (get_marked_views(second), get_predecessor(second)) == ([], first.SOPInstanceUID)
    expire_records(site)
    assert not list(site.spool.rglob("view-*"))


def test_a_queued_image_is_not_used_if_its_correction_was_scored_first(site, pacs):
    send(site.port, make_exam({"LCC": 0.9}, ["RCC", "LCC"]))
    (former_exam,) = site.listener._due_times
    del site.listener._due_times[former_exam]
    (corrected,) = site.process(make_image("LCC", 0.9, PatientID="P2"))
    site.listener._schedule_exam(former_exam)
    site.run_due_work()
    former = pacs.get_stored()[-1]
    assert (corrected.PatientID, get_score(corrected)) == ("P2", pytest.approx(0.9))
    assert (former.PatientID, count_views(former), get_score(former)) == ("P1", 1, pytest.approx(0.1))
    assert "has since arrived for another patient" in site.read_log()


@pytest.mark.parametrize(
    ("tags", "is_late"),
    [
        ({"PatientName": "Other^Woman"}, True),
        ({"PatientBirthDate": "19610101"}, False),
        ({"IssuerOfPatientID": "B"}, True),
    ],
)
def test_two_patients_in_one_study_get_a_result_each(site, tags, is_late):
    abnormal = make_image("LCC", 0.9, IssuerOfPatientID="A")
    normal = make_image("RCC", **{"IssuerOfPatientID": "A"} | tags)
    reports = site.process(abnormal) + site.process(normal) if is_late else site.process(abnormal, normal)
    for report, image in zip(reports, (abnormal, normal), strict=True):
        assert PatientIdentity.from_dicom(report) == PatientIdentity.from_dicom(image)
        assert count_views(report) == 1 and "PredecessorDocumentsSequence" not in report
    assert list(map(get_score, reports)) == pytest.approx([0.9, 0.1])


def test_exams_without_a_patient_id_get_a_result_each(site):
    reports = site.process(
        make_image("LCC", 0.9, PatientID=""), make_image("LCC", patient="P2", PatientID="")
    )
    assert sorted(map(get_score, reports)) == pytest.approx([0.1, 0.9])


def test_the_spool_keeps_no_name_and_no_unkeyed_digest(site):
    image = make_image("LCC")
    site.process(image)
    identity, pixel_digest = PatientIdentity.from_dicom(image), read_in_memory_image(image).compute_digest()
    for path in filter(os.path.isfile, site.spool.rglob("*")):
        assert path.stat().st_mode & 0o077 == 0
        assert pixel_digest.encode() not in path.read_bytes()
        for secret in ("Zoë", BIRTH_DATE, identity.family_name, identity.given_name, identity.birth_date):
            assert secret.encode() not in path.read_bytes() and secret not in site.read_log()


@pytest.mark.parametrize("tags", [{}, {"SOPInstanceUID": "1.2.3"}])
def test_a_retake_clears_the_error_of_a_blank_view(site, tags):
    (first,) = site.process(make_image("RCC"), make_image("LCC", PixelData=bytes(1024)))
    assert "could not be scored" in get_description(first)
    (second,) = site.process(make_image("LCC", 0.9, **tags))
    assert (get_outcome(second), get_score(second)) == (
        "All algorithms succeeded; with findings",
        pytest.approx(0.9),
    )


def test_a_damaged_copy_does_not_displace_a_cancer(site):
    site.process(make_image("LCC", 0.9))
    assert site.process(make_image("LCC", PixelData=bytes(10))) == []
    assert get_score(site.process(make_image("RCC"))[0]) == pytest.approx(0.9)


@pytest.mark.parametrize("tags", [{}, {"SOPInstanceUID": "1.2.3"}])
def test_a_corrected_side_moves_the_cancer(site, tags):
    site.process(make_image("LCC", 0.9), make_image("LMLO"))
    corrected = make_image("LCC", 0.9, ImageLaterality="R", **tags)
    (report,) = site.process(corrected)
    assert get_marked_views(report) == [("R", corrected.SOPInstanceUID)]
    assert "Right breast 0.900. Left breast 0.100." in get_description(report)


@pytest.mark.parametrize(
    ("earlier_score", "late_score", "classes", "verdict"),
    [
        (0.9, 0.1, ("normal", "suspicious"), "0.900 (threshold 0.500): suspicious."),
        (0.6, 0.7, ("benign", "malignant"), "0.600 (threshold 0.500): suspicious."),
        (0.1, 0.78, ("benign", "malignant"), "0.780 (threshold 0.750): malignant."),
        (0.1, 0.7, ("normal", "suspicious"), "0.700 (threshold 0.750): normal."),
    ],
)
def test_after_a_model_change_each_view_keeps_the_threshold_of_its_model(
    site, earlier_score, late_score, classes, verdict
):
    (first,) = site.process(make_image("LCC", earlier_score))
    site.model = FakeModel("b" * 64, threshold=0.75, classes=classes)
    site.start()
    (second,) = site.process(make_image("RCC", late_score))
    assert get_description(second).startswith(f"Exam score {verdict}")
    assert set(get_marked_views(first)) <= set(get_marked_views(second))
    assert (count_views(second), get_predecessor(second)) == (2, first.SOPInstanceUID)
    detections = find_items(second, "Detection Performed")
    assert {find_items(detection, "Algorithm Version")[0].TextValue for detection in detections} == {
        "a" * 12,
        "b" * 12,
    }


def test_after_a_model_change_a_withdrawn_mark_stays_withdrawn(site):
    site.model = FakeModel(threshold=0.7, view_rule="mean")
    site.start()
    site.process(make_image("LCC", 0.9), make_image("LMLO"))
    site.model = FakeModel("b" * 64)
    site.start()
    (report,) = site.process(make_image("RCC"))
    assert ": normal." in get_description(report) and get_marked_views(report) == []
    assert "calibrate the export again" in get_description(report)


def test_a_damaged_record_is_logged_and_reuses_no_uid(site):
    (first,) = site.process(make_image("LCC"))
    next(site.spool.glob("exam-*/record.json")).write_text("{")
    assert site.process(make_image("LCC"))[0].SOPInstanceUID != first.SOPInstanceUID
    assert "its record is damaged" in site.read_log()
