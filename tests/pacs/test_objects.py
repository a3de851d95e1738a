"""The content of the result objects, for the predictions of a fake model."""

import subprocess

import pydicom
import pytest
from pydicom import uid

import mammo_tf
from exams import check_presentation_state, find_items, get_outcome, list_dicom_errors, save_images
from mammo_tf.inference.case_metadata import build_cases
from mammo_tf.inference.exam_results import ScoredFiles
from mammo_tf.inference.scorer import Task
from mammo_tf.pacs.sources import build_dataset
from support import needs_program

from .harness import FakeModel, get_description, make_exam, make_image

pytestmark = [needs_program("dciodvfy"), needs_program("dcmpschk")]


@pytest.fixture
def write_results(tmp_path_factory):
    def write_results(images, damaged_bytes=None):
        """Return the objects of `images` by kind, after validating each."""
        directory, model = tmp_path_factory.mktemp("exam"), FakeModel()
        files = []
        for index, image in enumerate(images):
            files += save_images(directory / str(index), [image])
        if damaged_bytes is not None:
            files.append(directory / "damaged.dcm")
            files[-1].write_bytes(damaged_bytes)
        cases = build_cases(files, None, {})
        if damaged_bytes is not None:
            cases[-1].patient_id, cases[-1].study = cases[0].patient_id, cases[0].study
        predictions = {
            prediction.image: prediction
            for prediction in model.predict_tasks([Task(c.path) for c in cases if c.status == "used"])
        }
        scored = ScoredFiles(model.describe_model(), files, cases, predictions)
        assert mammo_tf.write_dicom_results(scored, directory / "out") == []
        objects = {"SR": [], "PR": [], "SC": []}
        for path in sorted((directory / "out").iterdir()):
            kind = path.name.split("-")[2]
            objects[kind].append(pydicom.dcmread(path))
            assert list_dicom_errors(path) == []
            assert kind != "PR" or check_presentation_state(path) == []
            assert kind != "SR" or not subprocess.run(["dsrdump", path], capture_output=True).returncode
        return objects

    return write_results


def make_code(value, meaning):
    return build_dataset(CodeValue=value, CodingSchemeDesignator="SCT", CodeMeaning=meaning)


def list_notes(state):
    return [
        text.UnformattedTextValue
        for annotation in state.GraphicAnnotationSequence
        if annotation.GraphicLayer == "NOTES"
        for text in annotation.TextObjectSequence
    ]


@pytest.mark.parametrize(
    "tags",
    [
        {
            "SOPClassUID": uid.BreastTomosynthesisImageStorage,
            "ImageType": ["DERIVED", "PRIMARY", "GENERATED_2D"],
        },
        {"StudyInstanceUID": "1.2.3"},
    ],
)
def test_each_sop_class_and_study_gets_its_own_presentation_state(write_results, tags):
    images = [make_image("RCC"), make_image("LCC", 0.9, **tags)]
    states = write_results(images)["PR"]
    assert {
        (state.StudyInstanceUID, reference.ReferencedSOPInstanceUID, len(state.GraphicAnnotationSequence))
        for state in states
        for series in state.ReferencedSeriesSequence
        for reference in series.ReferencedImageSequence
    } == {
        (image.StudyInstanceUID, image.SOPInstanceUID, count)
        for image, count in zip(images, (1, 2), strict=True)
    }
    assert len({state.SOPInstanceUID for state in states}) == 2


def test_the_image_library_has_the_rows_of_tid_4020(write_results):
    view = make_code("399162004", "cranio-caudal")
    view.ViewModifierCodeSequence = [make_code("399209000", "Implant Displaced")]
    times = {
        "StudyDate": "20240229",
        "StudyTime": "0930",
        "ContentDate": "20240301",
        "ContentTime": "093105.25",
    }
    complete = make_image(
        "LCC", ViewCodeSequence=[view], PatientOrientation=["A", "R"], ImagerPixelSpacing=[0.07, 0.1], **times
    )
    with pytest.warns(UserWarning, match="Invalid value"):
        malformed = make_image("RCC", ContentDate="1.3.24", PixelSpacing=[0, 0])
    (report,) = write_results([complete, malformed])["SR"]
    first, second = (
        entry.ContentSequence for entry in find_items(report, "Image Library")[0].ContentSequence
    )
    assert [row.ConceptNameCodeSequence[0].CodeValue for row in first] == [
        *("111027", "111031", "111044", "111043", "111060", "111061", "111018", "111019", "111026", "111066")
    ]
    assert {row.RelationshipType for row in first} == {"HAS ACQ CONTEXT"}
    (modifier,) = first[1].ContentSequence
    assert (modifier.RelationshipType, modifier.ConceptCodeSequence[0].CodeValue) == (
        "HAS CONCEPT MOD",
        "399209000",
    )
    assert [str(row.get("Date") or row.Time) for row in first[4:8]] == list(times.values())
    spacings = [row.MeasuredValueSequence[0] for row in first[8:]]
    assert [
        (spacing.NumericValue, spacing.MeasurementUnitsCodeSequence[0].CodeValue) for spacing in spacings
    ] == [
        (100, "um"),
        (70, "um"),
    ]
    assert len(second) == 2


def test_a_missing_breast_is_not_normal_in_any_object(write_results):
    objects = write_results(make_exam(views=["LCC", "LMLO"]))
    (report,), (state,), (capture,) = objects.values()
    assert get_outcome(report) == "Not all algorithms succeeded; without findings"
    assert (
        find_items(report, "Summary of Detections")[0].ConceptCodeSequence[0].CodeMeaning
        == "Partially Succeeded"
    )
    for text in (get_description(report), capture.ImageComments, *list_notes(state)):
        assert "incomplete, right breast missing" in text and "normal" not in text


def test_every_detection_refers_to_an_image(write_results):
    (report,) = write_results(make_exam(views=["RCC", "LCC"]), damaged_bytes=b"")["SR"]
    assert get_outcome(report) == "Not all algorithms succeeded; without findings"
    detections = find_items(report, "Detection Performed")
    assert detections and all(
        "ReferencedContentItemIdentifier" in detection.ContentSequence[-1] for detection in detections
    )


@pytest.mark.parametrize(("stated", "expected"), [(("NO", "NO"), "NO"), (("NO", ""), None)])
def test_the_capture_denies_burned_in_text_only_if_its_sources_do(write_results, stated, expected):
    images = [
        make_image(view, BurnedInAnnotation=value) for view, value in zip(("RCC", "LCC"), stated, strict=True)
    ]
    assert write_results(images)["SC"][0].get("BurnedInAnnotation") == expected


def test_two_views_under_one_instance_uid_keep_their_marks(write_results):
    objects = write_results(
        [make_image("LCC", 0.9, SOPInstanceUID="1.2"), make_image("RCC", SOPInstanceUID="1.2")]
    )
    assert get_outcome(objects["SR"][0]) == "All algorithms succeeded; with findings"
    assert [annotation.GraphicLayer for annotation in objects["PR"][0].GraphicAnnotationSequence] == [
        "MASS",
        "NOTES",
        "NOTES",
    ]


def test_corrected_attributes_give_other_uids_and_no_patient_id_is_needed(write_results):
    variants = [
        {},
        {"PatientName": "Muster^Zoë"},
        {"AccessionNumber": "A2"},
        {"PatientID": "", "PatientName": ""},
    ]
    uids = [write_results([make_image("LCC", **tags)])["SR"][0].SOPInstanceUID for tags in variants]
    assert len(set(uids)) == len(variants)
