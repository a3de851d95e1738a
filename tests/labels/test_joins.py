import shutil

import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.fileset import FileSet

from mammo_tf import InputError
from mammo_tf.cohort.builder import load_cohort
from mammo_tf.cohort.inspection import check_pixels, describe_cohort
from mammo_tf.labels.cohort_settings import CohortSettings
from support import write_image


@pytest.fixture
def pacs(tmp_path):
    """A PACS export: both breasts of patients 001 to 003, a prior study of 003, and files to exclude."""
    for patient, date in [("001", "20240102"), ("002", "20240103"), ("003", "20240304"), ("003", "20220403")]:
        for side in "LR":
            tags = {
                "PatientID": patient,
                "StudyDate": date,
                "AccessionNumber": f"A{date}",
                "ImageLaterality": side,
            }
            tags |= {"PatientName": "Secret^Name", "SOPInstanceUID": f"1.{date}.{ord(side)}"}
            write_image(tmp_path / f"{patient}/{date}/{side} é", **tags)
    write_image(
        tmp_path / "001/raw", **tags | {"PresentationIntentType": "FOR PROCESSING", "SOPInstanceUID": "1.1"}
    )
    report = Dataset()
    report.SOPClassUID, report.SOPInstanceUID, report.PatientID = uid.BasicTextSRStorage, "1.2", "001"
    report.save_as(tmp_path / "report", implicit_vr=True, enforce_file_format=True)
    FileSet().write(tmp_path)
    (tmp_path / "viewer.exe").write_bytes(b"MZ" * 999)
    return tmp_path


def load_test_cohort(directory, sheet, **options):
    if sheet:
        (directory / "labels.csv").write_text(sheet.replace(" | ", "\n"))
    return load_cohort(directory, None, CohortSettings(**options))


def get_labels_by_image(cohort):
    return {case.image.removesuffix(" é"): case.label for case in cohort.used}


BENIGN, MALIGNANT = "001/20240102/L", "003/20240304/R"


@pytest.mark.parametrize(
    "sheet",
    [
        "image,label | 001/20240102/L é,benign | 003/20240304/R é,malignant",
        "SOP Instance UID,label | 1.20240102.76,benign | 1.20240304.82,malignant",
        "patient,side,date,label | 1,left,,benign | 3,Right,2024-03-04,malignant",
        "patient,side,date,label | 1,L,02.01.2024,benign | 3,R,3/4/2024,malignant",
        "accession number,side,label | A20240102,L,benign | a20240304,R,malignant",
    ],
)
def test_each_kind_of_row_finds_its_images_and_every_file_has_a_case(pacs, sheet):
    cohort = load_test_cohort(pacs, sheet)
    cohort.validate()
    assert get_labels_by_image(cohort) == {BENIGN: "benign", MALIGNANT: "malignant"}
    assert len({case.image for case in cohort.cases}) == 12
    assert cohort.count_exclusions()["set aside as a DICOM index, report or other non-image"] == 2
    assert "Secret" not in repr(cohort)


def test_a_row_for_a_patient_labels_both_breasts(pacs):
    assert len(load_test_cohort(pacs, "patient_id,label | 001,benign | 002,malignant").used) == 4


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("patient_id,side,label | 001,L,benign | 003,R,malignant", "line 3 fits 2 studies of patient 003"),
        ("image,label | L é,benign", "that fits 001/20240102/L"),
        ("patient_id,accession,label | 002,A20240102,benign", "another patient"),
        ("image,patient_id,label | 1.20240102.76,a,benign | 1.20240102.76,b,benign", "different patients"),
        ("patient_id,date,label | 001,spring,benign", "must be a date"),
        ("patient_id,Seite,label | 001,L,benign | 002,R,malignant", "--column laterality=Seite"),
        ("patient,label | Jane Doe,benign", "seems to hold names"),
        ('patient_id,label,notes | 001,benign,"round | 002,malignant,', "Check its quotes"),
        ("a,Jane Doe,1961-02-03,cancer | b,Ann Roe,1950-01-01,normal", "has no header"),
    ],
)
def test_an_ambiguous_join_is_an_error(pacs, sheet, message):
    with pytest.raises(InputError, match=message):
        load_test_cohort(pacs, sheet)


def test_unlisted_breasts_get_a_class_but_other_studies_of_listed_ones_do_not(pacs):
    labels = get_labels_by_image(
        load_test_cohort(pacs, "patient_id,side,date,label | 003,R,20240304,malignant", unlisted="Normal")
    )
    assert (labels.pop(MALIGNANT), set(labels.values()), len(labels)) == ("malignant", {"normal"}, 6)
    assert "003/20220403/R" not in labels


@pytest.mark.parametrize(
    ("grades", "label"), [("1 4a", "positive"), ("1 3", None), ("1 6", None), ("3 5", "positive")]
)
def test_several_rows_give_the_worst_label(pacs, grades, label):
    sheet = " | ".join(["image,birads", *(f"1.20240102.76,{grade}" for grade in grades.split())])
    cohort = load_test_cohort(pacs, sheet, classes={"negative": [1], "positive": [4, 5]})
    assert [case.label for case in cohort.used] == ([label] if label else [])


@pytest.mark.parametrize(
    "sheet",
    [
        "patient_id,side,label | 003,R,6 | 001,L,4",
        "patient_id,side,date,label | 003,R,1999-01-01,5 | 001,L,,4",
        "image,label | 003/20240304/R é,5",
    ],
)
def test_the_unlisted_class_never_goes_to_a_breast_that_any_row_refers_to(pacs, sheet):
    cohort = load_test_cohort(pacs, sheet, unlisted="negative", classes={"negative": [1], "positive": [4, 5]})
    negative = [image for image, label in get_labels_by_image(cohort).items() if label == "negative"]
    assert [image[-1] for image in negative if image.startswith("003")] == ["L", "L"]


def test_an_id_that_is_given_once_applies_to_all_images_of_the_patient(pacs):
    cohort = load_test_cohort(
        pacs, "image,patient_id,label | 1.20240102.76,S1,benign | 1.20240102.82,,benign"
    )
    assert [case.patient_id for case in cohort.used] == ["S1", "S1"]


def test_day_and_month_have_one_order_in_the_whole_sheet(pacs):
    cohort = load_test_cohort(
        pacs, "patient_id,date,label | 001,01/02/2024,benign | 002,25/01/2024,malignant"
    )
    assert cohort.used == []


def test_unmatched_rows_stop_training_and_deliberate_exclusions_do_not(pacs):
    sheet = "patient_id,label,site | 001,benign,a | 002,malignant,a | 009,malignant,b"
    load_test_cohort(pacs, sheet, where={"site": ["a"]}).validate()
    with pytest.raises(InputError, match=r"50% of class 'malignant'.*009"):
        load_test_cohort(pacs, sheet).validate()


def write_class_directories(directory, ids):
    for index, patient in enumerate(ids):
        write_image(directory / ["Benign", "malignant"][index % 2] / f"deep/{index}", PatientID=patient)
    return directory


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["", "7"], "no patient id"),
        (["Anonymous", "removed"], "placeholder"),
        (["Mass-Test_P_00016_LEFT_CC", "8"], "names a side or a view"),
        (["12L", "12R", "13L"], "names a side or a view"),
        (["study"] * 8, "the same patient id"),
    ],
)
def test_ids_that_name_no_patient_stop_the_run_unless_images_are_independent(tmp_path, ids, message):
    with pytest.raises(InputError, match=f"{message}.*--independent-images"):
        load_test_cohort(write_class_directories(tmp_path, ids), None).validate()
    cohort = load_test_cohort(tmp_path, None, independent_images=True)
    cohort.validate()
    assert len(set(cohort.build_labels().patients)) == len(ids)


@pytest.mark.parametrize("ids", [["CC-01", "CC-02", "CC-03"], ["3cc4f00d", "1234-L", "99-X", "9a", "R17"]])
def test_ids_that_only_look_like_views_are_patients(tmp_path, ids):
    assert load_test_cohort(write_class_directories(tmp_path, ids), None).problems == []


def test_class_directories_may_be_inside_split_directories(tmp_path):
    write_class_directories(tmp_path / "train", "abcd")
    write_class_directories(tmp_path / "Test", "ef")
    (tmp_path / "train/Benign/desktop.ini").write_text("[junk]")
    report = describe_cohort(load_test_cohort(tmp_path, None), folds=5, test_share=0)
    assert (report["classes"], report["splits"]) == ({"benign": 3, "malignant": 3}, {"train": 4, "test": 2})
    assert report["problems"] == []


def test_the_checks_that_need_pixels(tmp_path):
    write_class_directories(tmp_path, "ab")
    pixels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    for name, content in [
        ("Benign/one", pixels),
        ("malignant/two", pixels * 16),
        ("Benign/blank", pixels * 0),
    ]:
        write_image(tmp_path / name, content, PatientID=name[-3:])
    cohort = load_test_cohort(tmp_path, None)
    assert describe_cohort(cohort, folds=5, test_share=0)["problems"] == []
    check_pixels(cohort)
    assert cohort.count_exclusions() == {"same picture with another label": 2, "the image is blank": 1}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("Lesion side", "Left Bilateral"),
        ("Cancer side", "L N/A"),
        ("x", "Lt Rt"),
        ("x", "links rechts"),
        ("x", "Izquierda Derecha"),
        ("x", "vasen oikea"),
        ("x", "левая правая"),
        ("x", "左 右"),
        ("x", "G D"),
        ("Location", "left-upper RUOQ"),
        ("x", "Left Left"),
        ("Affected breast", "1 2"),
        ("Côté", "1 2"),
    ],
)
def test_a_column_of_sides_stops_the_run_in_any_language(pacs, column, values):
    first, second = values.split()
    with pytest.raises(InputError, match=f"Column '{column}'.*seems to hold sides"):
        load_test_cohort(pacs, f"patient_id,{column},label | 001,{first},benign | 002,{second},malignant")


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        (
            "patient_id,q,label | 001,qa,benign | 001,qo,malignant | 002,qa,benign | 002,qo,benign",
            "'q'.*sides",
        ),
        ("patient_id,label,right_label | 001,benign,benign | 002,malignant,benign", "about one breast"),
        (
            "image,tumour side,label | 1.20240102.76,L,malignant | 1.20240102.82,L,malignant | "
            "1.20240103.76,,benign",
            "names the other breast than the header",
        ),
    ],
)
def test_other_ways_in_which_both_breasts_would_get_one_label(pacs, sheet, message):
    with pytest.raises(InputError, match=message):
        load_test_cohort(pacs, sheet).validate()


def test_a_named_column_of_sides_is_read_in_its_language(pacs):
    sheet = "patient_id,Seite,label | 001,linke Brust,benign | 002,beidseits,malignant"
    cohort = load_test_cohort(pacs, sheet, columns={"laterality": "Seite"})
    assert [case.laterality for case in cohort.used] == ["L", "L", "R"]


def test_a_cleavage_view_and_a_discs_previews_do_not_stop_the_run(pacs, png):
    write_image(pacs / "cleavage", PatientID="001", StudyDate="20240102", ImageLaterality="B")
    shutil.copy(png, pacs / "preview.png")
    cohort = load_test_cohort(pacs, "patient_id,side,label | 001,L,benign | 002,R,malignant")
    assert (len(cohort.used), describe_cohort(cohort, folds=2, test_share=0)["problems"]) == (2, [])


def test_archives_and_masks_that_do_not_fit_are_problems(tmp_path):
    shutil.make_archive(
        write_class_directories(tmp_path, "ab") / "malignant/more", "zip", tmp_path / "Benign"
    )
    assert (
        "more.zip (an archive"
        in describe_cohort(load_test_cohort(tmp_path, None), folds=2, test_share=0)["problems"][-1]
    )
    write_image(tmp_path / "mask", np.eye(16, 32, dtype=np.uint16))
    cohort = load_test_cohort(
        tmp_path, "image,label,mask | Benign/deep/0,benign,mask | malignant/deep/1,malignant,"
    )
    check_pixels(cohort)
    assert "expected the ratio" in cohort.problems[0]


def test_ordinary_columns_and_ids_are_not_taken_for_sides_or_totals(tmp_path):
    write_class_directories(tmp_path, ["N 1", "M 2"])
    sheet = "patient_id,label,Side effects,Breast density | N 1,normal,none,A | M 2,malignant,pain,B"
    assert len(load_test_cohort(tmp_path, sheet).used) == 2


def test_an_image_in_a_format_that_is_not_read_is_a_problem(tmp_path):
    (write_class_directories(tmp_path, "ab") / "malignant/scan.bmp").write_bytes(b"BM" * 99)
    assert "scan.bmp" in load_test_cohort(tmp_path, None).check_failure_rates()[0]


@pytest.mark.parametrize(
    ("study_uid", "expected"),
    [
        ("1.2.3.1", ["L1"]),
        ("1.2.3.9", []),  # no file has this UID
        ("1.2.3.2", []),  # this study has no left breast
        ("7", ["L1"]),  # an exam number
        ("02.01.2024", ["L1"]),  # a date in a column such as `datum`
    ],
)
def test_a_row_with_a_study_uid_never_labels_another_study(tmp_path, study_uid, expected):
    for side, study in ("L1", "R2"):
        tags = {"PatientID": "a", "ImageLaterality": side, "StudyInstanceUID": f"1.2.3.{study}"}
        write_image(tmp_path / f"{side}{study}", **tags)
    cohort = load_test_cohort(tmp_path, f"patient_id,side,study_uid,label | a,L,{study_uid},malignant")
    assert [case.image for case in cohort.used] == expected


def test_patients_with_the_same_exam_date_are_not_merged(tmp_path):
    write_class_directories(tmp_path, "ab")
    cohort = load_test_cohort(tmp_path, "patient_id,datum,label | a,02.01.2024,0 | b,02.01.2024,1")
    assert cohort.build_labels().patients.tolist() == [0, 1]


@pytest.mark.parametrize("date", ["05-OCT-2020", "05-OCT-2020 08:30", "05-oct-2020", "2020-10-05T08:30:00"])
def test_only_the_time_is_removed_from_a_date(tmp_path, date):
    for study_date in ("20201005", "20221005"):
        write_image(tmp_path / study_date, PatientID="a", StudyDate=study_date)
    cohort = load_test_cohort(tmp_path, f"patient_id,date,label | a,{date},malignant")
    assert [case.image for case in cohort.used] == ["20201005"]


@pytest.mark.parametrize(("patient_id", "match_count"), [("1,000", 0), ("1.000", 0), ("1,0", 1), ("1.00", 1)])
def test_a_thousands_separator_in_an_id_is_not_a_decimal_point(tmp_path, patient_id, match_count):
    write_image(tmp_path / "image", PatientID="1")
    cohort = load_test_cohort(tmp_path, f"patient_id;label | {patient_id};1.000")
    assert [case.label for case in cohort.used] == ["1"] * match_count


@pytest.mark.parametrize("header_id", ["Anonymous", "TRIAL7"])
@pytest.mark.parametrize("side", "LR")
def test_a_placeholder_header_id_does_not_link_an_unlisted_file_to_a_row(tmp_path, header_id, side):
    for name in "abc":
        write_image(tmp_path / name, PatientID=header_id, ImageLaterality="L")
    write_image(tmp_path / "unlisted", PatientID=header_id, ImageLaterality=side)
    sheet = "image,patient_id,label,split | a,a,malignant,train | b,b,malignant,train | c,c,malignant,test"
    case = load_test_cohort(tmp_path, sheet, unlisted="normal", independent_images=True).cases[-1]
    assert (case.status, case.label, case.patient_id, case.split) == ("used", "normal", "unlisted", "train")
    assert "no patient id" in load_test_cohort(tmp_path, sheet, unlisted="normal").problems[0]


def test_an_anonymous_file_with_an_unlisted_accession_is_not_a_failure(tmp_path):
    for name in "abc":
        write_image(tmp_path / name, PatientID="Anonymous", AccessionNumber=name, ImageLaterality="L")
    cohort = load_test_cohort(tmp_path, "patient_id,accession,label | 1,a,benign | 2,b,malignant")
    assert (cohort.cases[-1].status, cohort.cases[-1].reason) == ("excluded", "no row in the sheet")


def test_an_anonymous_file_of_a_test_patients_exam_is_not_labelled_for_training(tmp_path):
    for name, accession, side in ("aaL", "bbL", "caR"):
        write_image(tmp_path / name, AccessionNumber=accession, ImageLaterality=side)
    sheet = "patient_id,accession,side,split,label | 1,a,L,test,malignant | 2,b,L,train,malignant"
    cohort = load_test_cohort(tmp_path, sheet, unlisted="normal", independent_images=True)
    assert {case.path.name: case.status for case in cohort.cases} == {
        "a": "used",
        "b": "used",
        "c": "unmatched",
    }


def test_class_directories_with_a_placeholder_id_are_not_patient_directories(tmp_path):
    for name in ("normal", "benign", "malignant"):
        write_image(tmp_path / name / "image", PatientID="Anonymous")
    assert len(load_test_cohort(tmp_path, None, independent_images=True).used) == 3


def test_a_row_without_an_id_does_not_inherit_one_through_a_placeholder_header_id(tmp_path):
    for name in "abcd":
        write_image(tmp_path / name, PatientID="TRIAL7")
    cohort = load_test_cohort(tmp_path, "image,patient_id,label | a,a,0 | b,b,1 | c,c,1 | d,,0")
    assert [case.patient_id for case in cohort.used] == ["a", "b", "c", ""]
