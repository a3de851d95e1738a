import re
import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from PIL import Image

import mammo_tf
from exams import (
    PATIENT_NAME,
    VIEWS,
    check_presentation_state,
    find_items,
    find_mass_pixels,
    get_outcome,
    get_score,
    list_dicom_errors,
    make_phantom_exam,
    make_phantom_image,
    save_images,
)
from mammo_tf.cli import main
from mammo_tf.reading.reader import read_header
from support import needs_program


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-5000])


def read_results(directory):
    return {
        (d.PatientID, path.name.split("-")[2]): d
        for path in directory.iterdir()
        for d in [pydicom.dcmread(path)]
    }


@pytest.fixture(scope="module")
def exam_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exams")
    mixed = [
        make_phantom_image("mixed", "RCC", mass=True, inverted=True),
        make_phantom_image("mixed", "LCC", mass=True),
        make_phantom_image(
            "mixed",
            "RMLO",
            mass=True,
            RescaleSlope=2,
            RescaleIntercept=-99,
            WindowCenter=4000,
            WindowWidth=8000,
        ),
        make_phantom_image(
            "mixed", "LMLO", mass=True, VOILUTFunction="SIGMOID", PixelRepresentation=1, WindowCenter=0
        ),
    ]
    mixed[1].set_pixel_data(
        np.pad(mixed[1].pixel_array, [(0, 0), (0, 300)], "edge"),
        "MONOCHROME2",
        12,
        generate_instance_uid=False,
    )
    mixed[3].PixelData = (np.frombuffer(mixed[3].PixelData, "<i2") - 2048).tobytes()
    unusual_tags = {
        "SpecificCharacterSet": "ISO_IR 192",
        "PatientName": "山田^花子",
        "PatientSex": "FEMALE",
        "StudyTime": "25:61",
    }
    with pytest.warns(UserWarning, match="Invalid value"):
        save_images(directory, [make_phantom_image("odd", "LCC", mass=True, inverted=True, **unusual_tags)])
    save_images(directory, [*mixed, *make_phantom_exam("normal")])
    truncate_file(save_images(directory, make_phantom_exam("partly", ["RCC"]))[1])
    truncate_file(save_images(directory, make_phantom_exam("failed", views=["LCC"]))[0])
    return directory


@pytest.fixture(scope="module")
def scored(builtin, exam_directory):
    return builtin.predict_exams(exam_directory)


@pytest.fixture(scope="module")
def results(scored, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("results") / "dicom"
    assert mammo_tf.write_dicom_results(scored, output_directory) == []
    return read_results(output_directory)


@needs_program("dciodvfy")
@needs_program("dsrdump")
@needs_program("dcmpschk")
def test_each_exam_gets_three_valid_private_objects_in_its_study(results, scored):
    assert len(results) == 15
    for (patient, kind), result in results.items():
        assert list_dicom_errors(result.filename) == []
        assert subprocess.check_output(["stat", "-c%a", result.filename]) == b"600\n"
        assert result.StudyInstanceUID == make_phantom_image(patient, "LCC").StudyInstanceUID
        assert (result.PatientName, result.AccessionNumber) == (
            "山田^花子" if patient == "odd" else PATIENT_NAME,
            f"A-{patient}",
        )
        assert (result.ManufacturerModelName, result.SoftwareVersions[0]) == (
            "builtin",
            f"model {scored.model.version}",
        )
        assert "research only" in result.SeriesDescription
        if kind == "PR" and patient != "odd":  # dcmpschk reports any UTF-8 name as an error
            assert check_presentation_state(result.filename) == []
        if kind == "SR":
            dump = subprocess.run(["dsrdump", result.filename], capture_output=True, check=True)
            assert b"Mammography CAD SR" in dump.stdout
            assert not re.findall(rb"^[EF]: .*", dump.stderr, re.MULTILINE)


def test_the_report_distinguishes_no_findings_from_failure_and_has_the_scores_of_predict(
    results, builtin, exam_directory
):
    assert {patient: get_outcome(report) for (patient, kind), report in results.items() if kind == "SR"} == {
        "mixed": "All algorithms succeeded; with findings",
        "odd": "Not all algorithms succeeded; with findings",
        "normal": "All algorithms succeeded; without findings",
        "partly": "Not all algorithms succeeded; with findings",
        "failed": "No algorithms succeeded; without findings",
    }
    for group in builtin.predict_by("patient", exam_directory):
        report = results[group.patient_id, "SR"]
        assert (
            get_score(report) == pytest.approx(group.score, abs=1e-6)
            if not group.error
            else not find_items(report, "Certainty of impression")
        )
    (failed,) = find_items(results["partly", "SR"], "Failed Detections")
    assert (
        get_referenced_uid(results["partly", "SR"], failed.ContentSequence[0].ContentSequence[-1])
        == make_phantom_image("partly", "LCC").SOPInstanceUID
    )
    assert "not scored" in str(results["partly", "PR"].GraphicAnnotationSequence)


def get_referenced_uid(report, item):
    for position in item.ReferencedContentItemIdentifier[1:]:
        report = report.ContentSequence[position - 1]
    return report.ReferencedSOPSequence[0].ReferencedSOPInstanceUID


@pytest.mark.parametrize("view", VIEWS)
def test_the_reports_centres_lie_on_the_masses(results, view):
    report, (rows, columns) = results["mixed", "SR"], find_mass_pixels(view)
    expected_uid = make_phantom_image("mixed", view).SOPInstanceUID
    centres = [
        c.GraphicData
        for c in find_items(report, "Center")
        if get_referenced_uid(report, c.ContentSequence[0]) == expected_uid
    ]
    assert centres[0] == pytest.approx([columns.mean(), rows.mean()], abs=12)


@needs_program("dcmp2pgm")
@pytest.mark.parametrize(("patient", "view"), [*(("mixed", view) for view in VIEWS), ("odd", "LCC")])
def test_dcmtk_shows_each_image_as_we_read_it_with_an_outline_around_its_mass(
    results, exam_directory, tmp_path, patient, view
):
    source, state = (
        exam_directory / f"{make_phantom_image(patient, view).SOPInstanceUID}.dcm",
        results[patient, "PR"].filename,
    )
    arguments = ["dcmp2pgm", "--verbose", "--pstate", state, source, tmp_path / "shown.pgm"]
    dump = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout
    rendered = np.asarray(Image.open(tmp_path / "shown.pgm"), float)
    assert np.abs(rendered - mammo_tf.read_mammogram(source).pixels / 257).max() <= 2
    corners = np.array(re.findall(r"([\d.]+)\\([\d.]+), ", re.search(r"coordinates: (.*)", dump)[1]), float)
    (x0, y0), (x1, y1), (rows, columns) = corners.min(0), corners.max(0), find_mass_pixels(view)
    assert x0 < columns.min() < columns.max() < x1 < x0 + 3 * np.ptp(columns)
    assert y0 < rows.min() < rows.max() < y1 < y0 + 3 * np.ptp(rows)


def test_the_capture_shows_marks_only_where_there_are_findings(results):
    def find_marked_quarters(patient):
        pixels = results[patient, "SC"].pixel_array.astype(int)
        return [bool((part[..., 1] - part[..., 0] > 80).any()) for part in np.array_split(pixels, 4, axis=1)]

    assert find_marked_quarters("partly") == [True, False, False, False]
    assert find_marked_quarters("normal") == [False] * 4


def test_a_repeat_makes_no_duplicate_and_results_are_never_scored(results, exam_directory, tmp_path, capsys):
    copy = shutil.copytree(exam_directory, tmp_path / "exams")
    outputs = []
    for extra_arguments in ([], ["--pictures", str(copy / "pictures")]):
        assert (
            main(["predict", str(copy), "--by", "patient", "--dicom", str(copy / "out"), *extra_arguments])
            == 1
        )
        outputs.append(capsys.readouterr().out)
        assert {d.SOPInstanceUID for d in read_results(copy / "out").values()} == {
            d.SOPInstanceUID for d in results.values()
        }
        assert len(list((copy / "out").iterdir())) == 15
    assert outputs[0] == outputs[1]
    renamed = [shutil.copy(results["normal", kind].filename, tmp_path / kind) for kind in ("SR", "PR", "SC")]
    for path in [*renamed, *(copy / "pictures").iterdir()]:
        assert str(read_header(path).error) == "set aside as a result of mammo-tf"


def test_other_views_or_another_spacing_give_other_uids(builtin, tmp_path):
    images = make_phantom_exam("one", views=VIEWS[:2])
    for dicom in images:
        del dicom.ImagerPixelSpacing
    files = save_images(tmp_path, images)
    for subset, spacing_mm in ((files, None), (files[::-1], None), (files[:1], None), (files, 0.3)):
        mammo_tf.write_dicom_results(
            builtin.predict_exams(subset, pixel_spacing_mm=spacing_mm), tmp_path / "out"
        )
    assert len(list((tmp_path / "out").iterdir())) == 9


def test_what_gets_no_results_is_named_and_no_file_of_the_users_is_replaced(
    builtin, scored, results, png, tmp_path, capsys
):
    image_without_study = make_phantom_image("lacking", "LCC")
    del image_without_study.StudyInstanceUID
    (message,) = mammo_tf.write_dicom_results(
        builtin.predict_exams(save_images(tmp_path, [image_without_study])), tmp_path
    )
    assert "has no StudyInstanceUID" in message
    user_file = tmp_path / results["normal", "SR"].filename.rpartition("/")[2]
    user_file.write_text("mine")
    with pytest.raises(mammo_tf.InputError, match="not written by mammo-tf"):
        mammo_tf.write_dicom_results(scored, tmp_path)
    assert user_file.read_text() == "mine"
    assert main(["predict", str(png), "--dicom", str(tmp_path)]) == 2
    assert "none of these files" in capsys.readouterr().err
