import re

import openpyxl
import pytest
import xlwt

from mammo_tf import InputError
from mammo_tf.cohort.builder import load_cohort
from mammo_tf.labels.classes import LabelMapper
from mammo_tf.labels.cohort_settings import CohortSettings
from support import write_image

VALID_SHEET = "image,patient_id,label,pixel_spacing_mm\nx/ä.png,007,benign,0.2\nx/b.png,008,malignant,0.1\n"


def load_test_cohort(tmp_path, content, **options):
    for name in ("x/ä.png", "x/b.png", "c.png"):
        write_image(tmp_path / name)
    if content is not None:
        (tmp_path / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    cohort = load_cohort(tmp_path, None, CohortSettings(**options))
    cohort.validate()
    return cohort


@pytest.mark.parametrize(
    "content",
    [
        VALID_SHEET,
        VALID_SHEET.replace("benign", "Benign.").replace("0.2", "0.2 mm").replace("ä", "a\u0308"),
        VALID_SHEET.replace(",", ";").replace("0.", "0,"),
        VALID_SHEET.replace(",", "\t").encode("utf-16"),
        VALID_SHEET.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_SHEET.replace("\n", "\r").encode("cp1252"),
        "Our cohort, 2026\n\n" + VALID_SHEET.replace("\n", "\n,,,\n\n"),
        VALID_SHEET.replace("patient_id", "Patient ID")
        .replace("malignant", " Malignant ")
        .replace(",", ", "),
        VALID_SHEET.replace("/", "\\"),
        VALID_SHEET.replace("x/", "D:\\Study\\X\\").replace("png", "PNG"),
        VALID_SHEET.replace("x/", "")
        .replace(".png", "")
        .replace("image,patient_id,label", "File Name,Subject,Diagnosis"),
    ],
)
def test_sheet_encodings_and_dialects(tmp_path, content):
    assert [
        (c.path, c.patient_id, c.label, c.spacing_mm) for c in load_test_cohort(tmp_path, content).used
    ] == [
        (tmp_path / "x/ä.png", "007", "benign", 0.2),
        (tmp_path / "x/b.png", "008", "malignant", 0.1),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (VALID_SHEET.replace("label", "what"), "no column 'label'. Its columns are image, patient_id, what"),
        (VALID_SHEET.replace("patient_id", "who"), "have no patient id"),
        (
            VALID_SHEET.replace("label", "class").replace("pixel_spacing_mm", "cancer"),
            "Which of class, cancer",
        ),
        (VALID_SHEET.replace("x/b", "y/b"), "100% of class 'malignant'.*no such file"),
        (VALID_SHEET.replace("pixel_spacing_mm", "Label"), "several columns"),
        (VALID_SHEET.replace("007", ""), "have no patient id"),
        (VALID_SHEET.replace("0.1", "100"), "line 3: pixel_spacing_mm is '100'"),
        (VALID_SHEET.replace("0.1", "0,1"), "more cells than the header"),
        (VALID_SHEET.replace("pixel_spacing_mm", "split"), "train, validation or test"),
        (VALID_SHEET.replace("malignant", "benign"), "two or more classes"),
        (VALID_SHEET.replace("malignant", "odd"), "is the positive class"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_test_cohort(tmp_path, content)


@pytest.mark.parametrize("suffix", ["xlsx", "xls"])
def test_workbooks(tmp_path, suffix):
    table = [["Our cohort"], [], ["Image", "Patient", "BI-RADS"], ["ä", 7, 1], [], ["b", "008", "BI-RADS 4A"]]
    if suffix == "xlsx":
        workbook = openpyxl.Workbook()
        workbook.active.append(["Notes come first"])
        sheet = workbook.create_sheet("Cases")
        for line in table:
            sheet.append(line)
    else:
        workbook = xlwt.Workbook()
        sheet = workbook.add_sheet("Cases")
        for row, line in enumerate(table):
            for column, value in enumerate(line):
                sheet.write(row, column, value)
    workbook.save(tmp_path / f"cohort.{suffix}")
    cohort = load_test_cohort(tmp_path, None, classes={"negative": [1], "positive": [4, 5]})
    assert [(case.patient_id, case.label) for case in cohort.used] == [("7", "negative"), ("008", "positive")]


def test_columns_can_be_named(tmp_path):
    content = VALID_SHEET.replace("image,patient_id,label", "a,b,c")
    assert (
        len(
            load_test_cohort(
                tmp_path, content, label_column="C", columns={"image": "a", "patient_id": "b"}
            ).used
        )
        == 2
    )


def test_where_accounts_for_the_rows_that_it_drops(tmp_path):
    cohort = load_test_cohort(
        tmp_path, VALID_SHEET + "c.png,9,other,0.3\n", where={"pixel_spacing_mm": ["0.1", "0.2"]}
    )
    assert [case.status for case in cohort.cases] == ["used", "used", "excluded"]
    assert cohort.classes.names == ("benign", "malignant")


@pytest.mark.parametrize(
    ("values", "names", "positive"),
    [
        (["abnormal", "normal"], ("normal", "abnormal"), "abnormal"),
        (["1.0", "0"], ("0", "1"), "1"),
        (["malignant", "normal", "benign"], ("normal", "benign", "malignant"), "malignant"),
        (["fatty", "dense", "glandular"], ("dense", "fatty", "glandular"), None),
        (["0", "1", "2"], ("0", "1", "2"), None),
        (["cancer", "no cancer"], ("no cancer", "cancer"), "cancer"),
        (["0", "1", "4a", "BI-RADS 4C", "5", "6"], ("1", "4", "5"), "5"),
    ],
)
def test_inferred_classes(values, names, positive):
    classes = LabelMapper("label", values, {}).classes
    assert (classes.names, classes.positive) == (names, positive)


@pytest.mark.parametrize(("column", "values"), [("birads", "14"), ("density", "1234"), ("cancer", "01")])
def test_the_highest_grade_is_the_positive_class(column, values):
    labelling = LabelMapper(column, values, {})
    assert (labelling.classes.positive, labelling.problems) == (values[-1], [])


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("cancer", "0 1 9"),
        ("cancer", "0 1 2"),
        ("cancer", "1 5"),
        ("label", "0 1 99"),
        ("label", "-1 0 1"),
        ("label", "0 1 unknown"),
        ("birads", "1 4 9"),
        ("benign", "0 1"),
        ("No Finding", "0 1"),
        ("outcome", "1 2 5"),
        ("label", "abnormal carcinoma"),
        ("label", "lesion tumour"),
        ("label", "gutartig bösartig"),
    ],
)
def test_the_positive_class_is_never_guessed_nor_an_order_suggested(column, values):
    labelling = LabelMapper(column, values.split(), {})
    [problem] = labelling.problems
    assert labelling.classes.positive is None
    assert not set(values.split()) & set(re.split(r"\W+", problem.partition("--classes")[2]))


@pytest.mark.parametrize("totals", [",,49,", "Total,,49,", ",Summe:,49,"])
def test_a_row_of_totals_is_no_class(tmp_path, totals):
    cohort = load_test_cohort(tmp_path, VALID_SHEET + totals)
    assert (cohort.classes.names, cohort.count_exclusions()["a row of totals"]) == (
        ("benign", "malignant"),
        1,
    )


@pytest.mark.parametrize(("third", "expected"), [("train", "test"), ("test", "validation")])
def test_validation_is_the_test_set_where_there_is_no_other(tmp_path, third, expected):
    content = f"image,patient_id,label,split\nä,1,benign,train\nb,2,malignant,val\nc,3,benign,{third}"
    assert load_test_cohort(tmp_path, content).used[1].split == expected


def test_the_papers_task():
    values = ["1", "4a", "Bi-Rads 5", "3", "0", "6", ""]
    labelling = LabelMapper("label", values, {"negative": ["1"], "positive": ["4", "5"]})
    assert [labelling.map_value(value) for value in values] == [
        ("negative", ""),
        ("positive", ""),
        ("positive", ""),
        (None, "BI-RADS 3 (in no class)"),
        (None, "BI-RADS 0 (incomplete)"),
        (None, "BI-RADS 6 (known cancer)"),
        (None, "no label"),
    ]


def test_a_named_subgrade_overrules_its_grade():
    labelling = LabelMapper("birads", ["4a", "4b"], {"low": ["4A"], "high": ["4"]})
    assert [labelling.map_value(value)[0] for value in ("BI-RADS 4a", "4b")] == ["low", "high"]
