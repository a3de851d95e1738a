import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from mammo_tf import InputError
from mammo_tf.cohort.builder import load_cohort
from mammo_tf.cohort.cases import Case
from mammo_tf.cohort.inspection import describe_cohort
from mammo_tf.cohort.patients import find_id_problems
from mammo_tf.labels.cohort_settings import CohortSettings
from mammo_tf.labels.identifiers import find_rounded_ids
from support import write_image, write_rows


@given(st.integers(10**11, 10**18), st.sampled_from(["{:.5E}", "{:.2E}", "{:.0e}", "{:.6g}"]))
def test_scientific_notation_is_rounded(number, template):
    text = template.format(number)
    ids = {text, text.replace(".", ",")}
    assert find_rounded_ids([*ids, "1234"]) == ids


@pytest.mark.parametrize(
    ("ids", "is_rounded"),
    [
        (["880000000000", "880001000000.0"], True),
        ([f"12345678901234{n}0" for n in range(6)], True),
        (["880000000000", "880000000001", "880000000002"], False),
        (["12E345", "1e5", "1.2.840.5", "1000000", "8.80000123456E+11", "1234567890123450"], False),
    ],
)
def test_other_forms(ids, is_rounded):
    assert find_rounded_ids(ids) == (set(ids) if is_rounded else set())


@pytest.mark.parametrize(
    "columns",
    [
        ("image", "Subject ID"),
        ("Subject ID",),
        ("image", "patient_id", "MRN"),
        ("image", "pid", "Accession No"),
    ],
)
def test_problem_names_the_column_and_stops_training(tmp_path, columns):
    rows = []
    for index in range(4):
        image = write_image(tmp_path / f"{index}.dcm", PatientID=f"88000{index // 2}12345{index}")
        cells = {name: image.name if name == "image" else index for name in columns}
        rows.append(cells | {columns[-1]: f"8.8000{index // 2}E+11", "label": index % 2})
    cohort = load_cohort(tmp_path, write_rows(tmp_path / "labels.csv", rows), CohortSettings())
    expected = f"Column '{columns[-1]}' holds ids that a spreadsheet rounded"
    assert expected in describe_cohort(cohort, folds=2, test_share=0)["problems"][0]
    with pytest.raises(InputError, match=expected):
        cohort.validate()


def test_workbook_numbers_above_15_digits_are_rounded(tmp_path):
    workbook = Workbook()
    workbook.active.append(["image", "patient_id", "label"])
    for index in range(4):
        image = write_image(tmp_path / f"{index}.dcm")
        workbook.active.append([image.name, float(f"1.2345678901234{index}e18"), index % 2])
    workbook.save(tmp_path / "labels.xlsx")
    assert "rounded" in load_cohort(tmp_path, None, CohortSettings()).problems[0]


def test_prediction_gets_a_fault_for_the_rounded_ids_alone():
    cases = [Case("", None, patient_id, "") for patient_id in ("8.80000E+11", "8.80000E+11", "17")]
    [(fault, affected_cases)] = [entry for entry in find_id_problems(cases, allow_single_id=True) if entry[1]]
    assert ("rounded" in fault, affected_cases) == (True, cases[:2])
