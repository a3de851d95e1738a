import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid

from mammo_tf import InputError, Predictor
from mammo_tf.phantoms.breast import make_phantom
from support import add_implant, draw_paper_form, write_image, write_rows


@pytest.fixture
def patient_root(phantoms, tmp_path):
    """A directory for each of two patients, with the same file names."""
    for index, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        for side in "LR":
            shutil.copy(phantoms / f"images/phantom00{index}_{side}.dcm", tmp_path / name / f"{side}.dcm")
    return tmp_path


@pytest.fixture
def predict_groups(server, patient_root):
    def predict_groups(level, sheet=None, labels=None, **patients):
        rows = [{"image": f"{name}.dcm", "patient_id": patient} for name, patient in patients.items()]
        labels = write_rows(patient_root / sheet, rows) if sheet else labels
        groups = Predictor(server=server.address).predict_by(level, patient_root, labels=labels)
        return {group.patient_id + group.laterality: group for group in groups}

    return predict_groups


def get_failed_names(groups):
    return {name for name, group in groups.items() if group.error}


def test_a_row_never_joins_two_patients(predict_groups, patient_root):
    groups = predict_groups("patient", "a/who.csv", L="A1", R="A1")
    assert {name: [path.parent.name for path in group.images] for name, group in groups.items()} == {
        "A1": ["a", "a"],
        "phantom001": ["b", "b"],
    }
    with pytest.raises(InputError, match=r"fits a/L\.dcm, b/L\.dcm"):
        predict_groups("patient", "who.csv", L="A1")


def test_a_listed_view_that_is_missing_fails_its_patient(predict_groups):
    assert get_failed_names(
        predict_groups("patient", "a/who.csv", L="A1", R="A1", lost="A1", other="C3")
    ) == {"A1"}


def test_a_damaged_file_fails_the_patient_of_its_directory(predict_groups, patient_root):
    (patient_root / "b/viewer.exe").write_bytes(b"MZ")
    (patient_root / "a/series").mkdir()
    (patient_root / "a/series/cut.dcm").write_bytes((patient_root / "a/L.dcm").read_bytes()[:300])
    assert get_failed_names(predict_groups("breast")) == {"phantom000L", "phantom000R"}
    (patient_root / "b/viewer.exe").unlink()
    (patient_root / "a/series/cut.dcm").rename(patient_root / "cut.dcm")
    groups = predict_groups("patient")
    assert (get_failed_names(groups), "any answer may lack it" in groups[""].error) == ({""}, True)


def test_a_copy_counts_once(predict_groups, patient_root):
    def compute_score(*names):
        rows = [{"image": f"{name}.dcm", "patient_id": "A1", "side": "L"} for name in names]
        write_rows(patient_root / "a/who.csv", rows)
        return predict_groups("breast", labels=patient_root / "a/who.csv")["A1L"].probabilities

    before = compute_score("L", "R")
    shutil.copy(patient_root / "a/L.dcm", patient_root / "a/copy.dcm")
    assert compute_score("L", "R", "copy") == pytest.approx(before, abs=1e-7)


@pytest.fixture
def exam(server, tmp_path):
    """A helper that writes images of one patient and scores all images in its directory."""

    class Exam:
        predictor = Predictor(server=server.address)

        def add(self, name, pixels=None, **tags):
            if pixels is None:
                pixels = make_phantom(len(list(tmp_path.rglob("*"))), mass="mass" in name, rows=256).pixels
            default_tags = {
                "PatientID": "T1",
                "ImageLaterality": name.rpartition("/")[2][0],
                "ViewPosition": "CC",
            }
            return write_image(tmp_path / name, pixels, **default_tags | tags)

        def predict_by(self, level, directory="", **options):
            return self.predictor.predict_by(level, tmp_path / directory, **options)

    return Exam()


@pytest.mark.parametrize("level", ["breast", "patient"])
def test_each_exam_has_the_same_rows_as_when_scored_separately(exam, level):
    for name in ("2022/L", "2024/L-mass", "2024/R"):
        exam.add(name, StudyDate=f"{name[:4]}0301", AccessionNumber=f"A{name[:4]}")
    groups = exam.predict_by(level)
    assert groups == exam.predict_by(level, "2022") + exam.predict_by(level, "2024")
    assert (groups[0].accession, groups[-1].study_date) == ("A2022", "2024-03-01")
    assert ("no image of the right breast" in groups[0].warning) == (level == "patient")


@pytest.mark.parametrize("fault", ["raw", "zipped", "zipped among others"])
def test_a_side_that_could_not_be_scored_is_an_error(exam, tmp_path, fault):
    exam.add("R")
    left = exam.add("L", PresentationIntentType="FOR PROCESSING")
    if fault != "raw":
        shutil.make_archive(tmp_path / "left", "zip", tmp_path, left.name)
        left.unlink()
    if fault == "zipped among others":
        exam.add("R2", PatientID="T2")
    result = exam.predict_by("patient")[0]
    assert (result.patient_id, result.prediction, result.probabilities) == ("T1", "", {})
    assert ("raw pixels" if fault == "raw" else "an archive") in result.error
    assert {group.laterality: bool(group.error) for group in exam.predict_by("breast")}["L"]


def test_forms_raw_duplicates_and_reports_change_nothing(exam):
    exam.add("L")
    exam.add("R")
    before = exam.predict_by("patient")
    exam.add("L-raw", PresentationIntentType="FOR PROCESSING")
    exam.add("form", draw_paper_form(), ImageLaterality="", ConversionType="SD")
    exam.add("undeclared form", draw_paper_form(), ImageLaterality="")
    exam.add("L-ultrasound", Modality="US", SOPClassUID=uid.UltrasoundImageStorage, StudyDate="20200101")
    assert exam.predict_by("patient") == before
    assert before[0].prediction


def test_a_cleavage_view_fails_nothing(exam):
    left = make_phantom(1, rows=256).pixels
    for name, pixels in {"L": left, "R": None, "B": None, "B-both": np.hstack([left[:, ::-1], left])}.items():
        exam.add(name, pixels)
    assert {group.laterality: group.error for group in exam.predict_by("breast")} == dict.fromkeys("BLR", "")


def test_an_implant_is_scored_and_named(exam, tmp_path):
    exam.add("L-seen", add_implant(make_phantom(1, rows=256).pixels))
    exam.add("L-stated", BreastImplantPresent="YES")
    exam.add("R")
    predictions = list(exam.predictor.predict(tmp_path))
    assert [("implant" in prediction.warning, bool(prediction.prediction)) for prediction in predictions] == [
        (1, 1),
        (1, 1),
        (0, 1),
    ]
    assert ["implant" in group.warning for group in exam.predict_by("breast")] == [True, False]


def test_any_sheet_of_training_names_patients_and_exams(exam, tmp_path):
    for name in ("L1", "L2"):
        exam.add(name, AccessionNumber=name, PatientID="anonymous")
    rows = [{"Accession No": name, "Code": "S7", "Exam date": f"31.03.202{name[1]}"} for name in ("L1", "L2")]
    groups = exam.predict_by(
        "patient", labels=write_rows(tmp_path / "s.csv", rows), columns={"patient_id": "Code"}
    )
    assert [(group.patient_id, group.study_date) for group in groups] == [
        ("S7", "2021-03-31"),
        ("S7", "2022-03-31"),
    ]


def test_a_listed_view_is_missed_wherever_the_sheets_paths_start(exam, tmp_path):
    for name in ("L1", "L2"):
        exam.add(f"images/{name}.dcm", StudyInstanceUID="1.2.3")
    rows = [
        {"image": name, "patient_id": "T1", "side": name[0], "exam_id": "E1"} for name in ("L1", "L2", "R1")
    ]
    [result] = exam.predict_by("patient", "images/L1.dcm", labels=write_rows(tmp_path / "sheet.csv", rows))
    assert ("R1: no such file" in result.error, "L2" in result.error) == (True, False)


def list_file_names(groups):
    return sorted(sorted(path.name for path in group.images) for group in groups)


@pytest.mark.parametrize("study_uids", [("1.2.1", "1.2.1"), ("1.2.1", "1.2.2")])
@pytest.mark.parametrize(
    ("keyword", "first", "second", "is_same_patient"),
    [
        ("PatientID", "007", "7", False),
        ("PatientID", "ab1", "AB1", False),
        ("IssuerOfPatientID", "NORTH", "SOUTH", False),
        ("PatientName", "DOE^ANNA", "DOE^BETH", False),
        ("PatientBirthDate", "19500101", "19700101", False),
        ("PatientName", "DOE^ANNA^^", "Doe^Anna^Maria", True),
        ("PatientBirthDate", "19500101", "", True),
    ],
)
def test_images_share_a_result_unless_they_contradict(
    exam, study_uids, keyword, first, second, is_same_patient
):
    for name, value, study_uid in zip("LR", (first, second), study_uids, strict=True):
        exam.add(name, StudyInstanceUID=study_uid, StudyDate="20240301", **{keyword: value})
    assert list_file_names(exam.predict_by("patient")) == (
        [["L", "R"]] if is_same_patient else [["L"], ["R"]]
    )


def test_an_image_without_a_name_joins_only_the_patient_of_its_study(exam):
    for name, patient_name, study_uid in (
        ("L1", "A", "1"),
        ("L2", "B", "2"),
        ("R2", "", "2"),
        ("R3", "", "3"),
    ):
        exam.add(name, PatientName=patient_name, StudyInstanceUID=f"1.2.{study_uid}", StudyDate="20240301")
    assert list_file_names(exam.predict_by("patient")) == [["L1"], ["L2", "R2"], ["R3"]]


def test_a_sheet_without_leading_zeros_joins_no_patients(exam, tmp_path):
    exam.add("images/L", PatientID="007")
    exam.add("images/R", PatientID="7")
    sheet = write_rows(tmp_path / "sheet.csv", [{"patient_id": "7", "spacing": 0.9}])
    groups = exam.predict_by("patient", "images", labels=sheet)
    assert [(group.patient_id, group.images[0].name) for group in groups] == [("007", "L"), ("7", "R")]


def test_exams_without_a_patient_id_have_rows_of_their_own(exam):
    exam.add("L0")
    for name, patient_id in (("L1", ""), ("R1", ""), ("L2", "anonymous")):
        exam.add(name, PatientID=patient_id, StudyInstanceUID=f"1.2.{name[1]}", StudyDate="20240301")
    for name in ("L3", "R4"):
        exam.add(name, PatientID="")
    groups = exam.predict_by("patient")
    assert list_file_names(groups) == [["L0"], ["L1", "R1"], ["L2"], ["L3"], ["R4"]]
    assert all(group.prediction for group in groups)
    assert ["no patient id" in group.warning for group in groups] == [False, True, True, True, True]


def test_an_unattributed_file_is_named_on_every_row_and_listed_in_none(exam, tmp_path):
    for name, patient_id in (("L1", "P1"), ("R1", "P1"), ("L2", "P2")):
        exam.add(name, PatientID=patient_id)
    (tmp_path / "empty.dcm").touch()
    groups = exam.predict_by("patient")
    assert list_file_names(groups) == [["L1", "R1"], ["L2"], ["empty.dcm"]]
    assert all("a damaged file" in group.warning for group in groups[:2])
    assert [bool(group.error) for group in groups] == [False, True, True]


@pytest.mark.parametrize("tags", [{"ImageLaterality": ""}, {"ImageLaterality": "L"}])
def test_a_colour_capture_is_set_aside(exam, tags):
    exam.add("L")
    exam.add("R")
    expected = exam.predict_by("patient")
    sheet = pydicom.dcmread(path := exam.add("sheet", ViewPosition="", **tags))
    sheet.set_pixel_data(np.full((64, 64, 3), (20, 60, 160), np.uint8), "RGB", 8)
    sheet.save_as(path)
    assert exam.predict_by("patient") == expected


def test_a_retake_replaces_only_its_own_view(exam):
    exam.add("L")
    exam.add("R")
    exam.add("L-blank", np.zeros((64, 64), np.uint16), ViewPosition="MLO")
    assert "blank" in exam.predict_by("patient")[0].error
    exam.add("L-retake", ViewPosition="MLO")
    [group] = exam.predict_by("patient")
    assert (group.error, "left MLO images could not be scored" in group.warning) == ("", True)


def test_a_damaged_tile_is_not_replaced_by_another_of_the_same_view(exam):
    exam.add("R")
    exam.add("L-first-tile")
    path = exam.add("L-second-tile")
    path.write_bytes(path.read_bytes()[:-5000])
    assert "L-second-tile" in exam.predict_by("patient")[0].error
