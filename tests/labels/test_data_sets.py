"""Public data sets in their download layouts, with tiny images and, where available, the real sheets."""

import csv
import json
import plistlib
import shutil
from collections import Counter

import numpy as np
import pytest
from openpyxl import load_workbook

from mammo_tf import InputError
from mammo_tf.cohort.builder import load_cohort
from mammo_tf.labels.boxes import read_boxes
from mammo_tf.labels.cohort_settings import CohortSettings
from support import REAL_DATA, needs_real_data, read_csv, write_image, write_rows


def load_test_cohort(directory, sheet=None, crops=False, lesions=None, **options):
    return load_cohort(directory, sheet, CohortSettings(**options), crops=crops, lesions=lesions)


def make_gradient(rows, columns):
    return np.arange(rows * columns, dtype=np.uint16).reshape(rows, columns) % 4000


def list_boxes(cohort):
    return [list(case.boxes) for case in cohort.used]


def summarise_cases(cohort):
    cohort.validate()
    return [(case.patient_id, case.label, case.laterality, case.split) for case in cohort.used]


def test_inbreast(tmp_path):
    (tmp_path / "INbreast.csv").write_text(
        "Patient ID;Patient age;Laterality;View;Acquisition date;File Name;ACR;Bi-Rads\n"
        "removed;removed;R;CC;201001;101;4;1\nremoved;removed;R;MLO;201101;102;4;4c\nremoved;removed;L;CC;201001;103;2;6\n"
    )
    for name in ("101_ab12_MG_R_CC_ANON", "102_ab12_MG_R_ML_ANON", "103_cd34_MG_L_CC_ANON"):
        write_image(tmp_path / f"AllDICOMs/{name}.dcm", make_gradient(60, 40))
    (tmp_path / "AllDICOMs/102.roi").write_text("an outline")
    cohort = load_test_cohort(tmp_path, classes={"negative": [1], "positive": [4, 5]})
    assert summarise_cases(cohort) == [("ab12", "negative", "R", ""), ("ab12", "positive", "R", "")]
    assert [case.view for case in cohort.used] == ["CC", "MLO"]

    outlines = [
        ("Mass", ["(3.5, 20.0)", "(9.0, 22.0)", "(5.0, 30.0)"]),
        ("Spiculated Region", ["(1, 18)", "(12, 18)", "(12, 33)"]),
        ("Assymetry", ["(20, 40)", "(30, 40)", "(30, 50)"]),
        ("Calcification", ["(30, 5)", "(31, 5)", "(31, 6)"]),
        ("Calcification", ["(33, 9)"]),
    ]
    (tmp_path / "AllXML").mkdir()
    plist = {"Images": [{"ROIs": [{"Name": name, "Point_px": points} for name, points in outlines]}]}
    (tmp_path / "AllXML/102.xml").write_bytes(plistlib.dumps(plist))
    for lesions in (None, tmp_path / "AllXML"):
        assert list_boxes(load_test_cohort(tmp_path, lesions=lesions)) == [
            [],
            [(4, 20, 10, 31), (20, 40, 31, 51)],
        ]
    (tmp_path / "AllXML/101.xml").write_text("<plist><dict>")
    assert "101.xml is not an OsiriX" in load_test_cohort(tmp_path).notes[0]


def test_rsna(tmp_path):
    (tmp_path / "train.csv").write_text(
        "site_id,patient_id,image_id,laterality,view,age,cancer,BIRADS\n2,10,71,L,CC,61,0,\n1,11,72,R,MLO,50,1,0\n"
    )
    (tmp_path / "test.csv").write_text("site_id,patient_id,image_id,laterality\n2,12,73,L\n")
    for name in ("train_images/10/71", "train_images/11/72", "test_images/12/73"):
        write_image(tmp_path / f"{name}.dcm")
    assert summarise_cases(load_test_cohort(tmp_path)) == [("10", "0", "L", ""), ("11", "1", "R", "")]


def test_vindr(tmp_path):
    sheet = "study_id,series_id,image_id,laterality,view_position,breast_birads,breast_density,split\n"
    sheet += "s1,x,i1,L,CC,BI-RADS 1,DENSITY C,training\ns2,y,i2,R,CC,BI-RADS 5,DENSITY B,test\n"
    for name in ("breast-level_annotations.csv", "finding_annotations.csv"):
        (tmp_path / name).write_text(sheet)
    for name in ("s1/i1", "s2/i2"):
        write_image(tmp_path / f"images/{name}.dicom", make_gradient(60, 40))
    cohort = load_test_cohort(tmp_path, classes={"negative": [1], "positive": [4, 5]})
    assert summarise_cases(cohort) == [("s1", "negative", "L", "train"), ("s2", "positive", "R", "test")]
    assert cohort.class_descriptions == {"negative": "BI-RADS 1", "positive": "BI-RADS 5"}

    findings = "study_id,image_id,height,width,finding_categories,xmin,ymin,xmax,ymax\n"
    findings += "s1,i1,60,40,['No Finding'],,,,\n"
    for size, expected in (("60,40", [(3, 10, 20, 30)]), ("120,80", [(2, 5, 10, 15)]), ("60,60", [])):
        (tmp_path / "finding_annotations.csv").write_text(f"{findings}s2,i2,{size},['Mass'],2.5,10,20,30\n")
        assert list_boxes(cohort := load_test_cohort(tmp_path)) == [[], expected]
    assert "drawn on 60×60 pixels" in cohort.notes[0]


@pytest.mark.parametrize(
    ("categories", "finding_grade", "breast_grade", "is_lesion"),
    [
        ("['Mass']", "BI-RADS 4", "BI-RADS 5", True),
        ("['Nipple Retraction', 'Suspicious Calcification']", "BI-RADS 5", "BI-RADS 5", True),
        ("['Architectural Distortion']", "", "BI-RADS 4", True),
        ("['Focal Asymmetry']", "BI-RADS 3", "BI-RADS 3", True),
        ("['Mass']", "BI-RADS 3", "BI-RADS 4", False),
        ("['Suspicious Lymph Node']", "", "BI-RADS 5", False),
        ("['Skin Thickening', 'Skin Retraction', 'Nipple Retraction']", "BI-RADS 4", "BI-RADS 4", False),
    ],
)
def test_vindr_boxes_are_lesions_of_the_breast(tmp_path, categories, finding_grade, breast_grade, is_lesion):
    row = {"image_id": "i", "height": 60, "width": 40, "xmin": 2, "ymin": 2, "xmax": 9, "ymax": 9}
    row |= {"finding_categories": categories, "finding_birads": finding_grade, "breast_birads": breast_grade}
    assert len(read_boxes(write_rows(tmp_path / "finding_annotations.csv", [row]))) == is_lesion


@pytest.mark.parametrize(
    ("column", "tags", "expected"),
    [
        ("ROI_coords", {"PatientOrientation": ["P", "L"], "ImageLaterality": "R"}, [(30, 5, 38, 15)]),
        ("PNG_ROI_coords", {"PatientOrientation": ["P", "R"], "ImageLaterality": "L"}, [(30, 5, 38, 15)]),
        ("ROI_coords", {"PatientOrientation": ["A", "L"], "ImageLaterality": "R"}, [(2, 5, 10, 15)]),
        ("ROI_coords", {"PatientOrientation": ["P", "L"], "ViewPosition": "XCCL"}, [(2, 5, 10, 15)]),
        ("ROI_coords", {"ImageLaterality": "R"}, [(30, 5, 38, 15)]),
        ("ROI_coords", {"ImageLaterality": "L"}, [(2, 5, 10, 15)]),
        ("DCM_ROI_coords", {"PatientOrientation": ["P", "L"], "ImageLaterality": "R"}, [(2, 5, 10, 15)]),
        ("ROI_coords", {}, None),
    ],
)
@pytest.mark.parametrize("tissue_columns", [slice(0, 20), slice(20, 40)])
def test_embed_boxes_are_mirrored_by_the_header_alone(tmp_path, column, tags, expected, tissue_columns):
    pixels = np.zeros((60, 40), np.uint16)
    pixels[:, tissue_columns] = 3000
    for name in "01":
        write_image(tmp_path / f"{name}.dcm", pixels, **tags)
    write_rows(tmp_path / "labels.csv", [{"image": f"{n}.dcm", "patient_id": n, "label": n} for n in "01"])
    table = write_rows(tmp_path / "table.csv", [{"anon_dicom_path": "/a/1.dcm", column: "((5, 2, 15, 10),)"}])
    if expected is None:
        with pytest.raises(InputError, match="unknown whether its box is mirrored"):
            load_test_cohort(tmp_path, lesions=table)
    else:
        assert list_boxes(load_test_cohort(tmp_path, lesions=table)) == [[], expected]


def test_embed_is_joined_by_accession_and_side(tmp_path):
    columns = "empi_anon,acc_anon,desc,side,asses,bside,path_severity,age_at_study"
    findings = [
        "1,11,MG Screen Bilat,,N,,,50.5",
        "2,22,MG Screen Bilat,L,A,L,0.0,61",  # implies a negative right breast
        "3,33,MG Diagnostic Bilat,R,S,R,4.0,70",
        "3,33,MG Diagnostic Bilat,B,B,L,1.0,70",
        "1,11,MG Screen Bilat,L,K,,,50.5",  # has no pathology result
    ]
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/EMBED_OpenData_clinical.csv").write_text("\n".join([columns, *findings]))
    images, pixels = [], np.pad(np.full((60, 20), 3000, np.uint16), ((0, 0), (20, 0)))
    for index, (patient, side) in enumerate([(p, side) for p in "123" for side in "LRL"]):
        name = f"cohort_1/{patient}/1.2/1.2.{index}.dcm"
        write_image(tmp_path / "images" / name, pixels)
        images.append(
            {
                "acc_anon": patient * 2,
                "anon_dicom_path": f"/mnt/disk/{name}",
                "ImageLateralityFinal": side,
                "FinalImageType": "2D",
                "spot_mag": "1.0" if index % 3 == 2 else "",
                "ROI_coords": {3: "((5, 22, 15, 30), (40, 25, 50, 35))", 7: "[[[5, 2, 15, 10]]]"}.get(
                    index, "()"
                ),
            }
        )
    write_rows(tmp_path / "tables/EMBED_OpenData_metadata_reduced.csv", images)
    assert [row[:3] for row in summarise_cases(load_test_cohort(tmp_path))] == [
        ("1", "1", "R"),
        ("2", "1", "R"),
        ("3", "2", "L"),
        ("3", "4", "R"),
    ]
    assert "--label-column cancer" in load_test_cohort(tmp_path).notes[0]
    cohort = load_test_cohort(tmp_path, label_column="cancer")
    assert not cohort.notes
    assert [case.label for case in cohort.used] == [*"01010"]
    assert list_boxes(cohort) == [[], [(22, 5, 30, 15), (25, 40, 35, 50)], [], [], [(30, 5, 38, 15)]]
    assert cohort.used[0].traits["age"] == "50.5"


def test_coco_and_sizes_give_the_boxes_that_corners_give(tmp_path):
    write_rows(tmp_path / "labels.csv", [{"image": f"{n}.dcm", "patient_id": n, "label": n} for n in "01"])
    for name in "01":
        write_image(tmp_path / f"{name}.dcm", make_gradient(60, 40))
    coco = {"images": [{"id": 7, "file_name": "1.png", "height": 30, "width": 20}], "annotations": []}
    coco["annotations"].append({"image_id": 7, "category_id": 1, "bbox": [2, 5, 8, 10]})
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    (tmp_path / "sizes.csv").write_text("File;X;Y;Width;Height\n1.dcm;4;10;16;20\n")
    (tmp_path / "both.csv").write_text("file,width,height,x,y,w,h\n1.dcm,40,60,4,10,16,20\n")
    (tmp_path / "corners.csv").write_text("file,width,height,ymin,xmin,ymax,xmax\n1.dcm,40,60,10,4,30,20\n")
    for name in ("boxes.json", "sizes.csv", "both.csv", "corners.csv"):
        assert list_boxes(load_test_cohort(tmp_path, lesions=tmp_path / name)) == [[], [(4, 10, 20, 30)]]
    (tmp_path / "sizes.csv").write_text("image,x,y,w,h\n1.dcm,0.9,0.5,0.2,0.1\n")
    (tmp_path / "boxes.json").write_text(json.dumps(coco["annotations"]))
    for name, message in (("sizes.csv", "pixels, not fractions"), ("boxes.json", "not in the COCO format")):
        with pytest.raises(InputError, match=message):
            load_test_cohort(tmp_path, lesions=tmp_path / name)


@needs_real_data
def test_cbis_ddsm_masks_are_found_among_crops(tmp_path):
    sheet = REAL_DATA / "sheets/cbis-ddsm/mass_case_description_test_set.csv"
    write_image(tmp_path / "Mass-Test_P_00016_LEFT_CC/study/series/1-1.dcm", make_gradient(90, 60))
    write_image(tmp_path / "Mass-Test_P_00016_LEFT_CC_1/study/ROI mask images/1-1.dcm", make_gradient(30, 20))
    mask = write_image(
        tmp_path / "Mass-Test_P_00016_LEFT_CC_1/study/cropped images/1-2.dcm", make_gradient(78, 52)
    )
    cohort = load_test_cohort(tmp_path, sheet)
    assert [case.masks for case in cohort.used] == [(mask,)]
    assert "no row in the sheet" not in cohort.count_exclusions()


@needs_real_data
def test_mias_info_gives_the_labels_that_were_derived_from_it():
    cohort = load_test_cohort(REAL_DATA / "mias", REAL_DATA / "mias/Info.txt")
    expected_rows = read_csv(REAL_DATA / "mias/labels.csv")
    assert [(c.image, c.patient_id, c.label, c.spacing_mm) for c in cohort.used] == [
        (row["image"], row["patient_id"], row["label"], 0.2) for row in expected_rows
    ]
    from_sheet = load_test_cohort(REAL_DATA / "mias", lesions=REAL_DATA / "mias/lesions.csv")
    assert list_boxes(cohort) == list_boxes(from_sheet) != list_boxes(load_test_cohort(REAL_DATA / "mias"))
    calcifications = load_test_cohort(
        REAL_DATA / "mias",
        REAL_DATA / "mias/Info.txt",
        label_column="severity",
        where={"abnormality": ["CALC"]},
    )
    assert Counter(case.label for case in calcifications.used) == {"benign": 12, "malignant": 13}


@needs_real_data
def test_cmmd_calcifications(tmp_path):
    sheet = shutil.copy(REAL_DATA / "sheets/cmmd/CMMD_clinicaldata_revision.xlsx", tmp_path)
    rows = list(load_workbook(sheet).active.values)[1:]
    for patient in {row[0] for row in rows if row[4] == "calcification"}:
        for index, side in enumerate("LR"):
            write_image(
                tmp_path / f"CMMD/{patient}/study/1-{index}.dcm", PatientID=patient, ImageLaterality=side
            )
    actual = summarise_cases(load_test_cohort(tmp_path, where={"abnormality": ["calcification"]}))
    assert actual == [(row[0], row[5].lower(), row[1], "") for row in rows if row[4] == "calcification"]
    assert len(actual) == 262


@needs_real_data
def test_pooled_cbis_ddsm_drops_test_patients_from_training(tmp_path):
    rows = []
    for sheet in (REAL_DATA / "sheets/cbis-ddsm").glob("*_set.csv"):
        shutil.copy(sheet, tmp_path)
        with sheet.open(newline="") as file:
            rows += csv.DictReader(file)
    image = write_image(tmp_path / ".image").read_bytes()
    for case in {row["image file path"].split("/")[0] for row in rows}:
        (tmp_path / f"CBIS-DDSM/{case}/study/series").mkdir(parents=True)
        (tmp_path / f"CBIS-DDSM/{case}/study/series/1-1.dcm").write_bytes(image)
    cohort = load_test_cohort(tmp_path)
    split_counts = Counter(
        split for _, split in {(patient, split) for patient, _, _, split in summarise_cases(cohort)}
    )
    assert split_counts.total() == len({row["patient_id"] for row in rows})
    assert len({case.patient_id for case in cohort.cases if "official split" in case.reason}) == 31
    malignant = {row["image file path"].split("/")[0] for row in rows if row["pathology"] == "MALIGNANT"}
    assert all((case.image.split("/")[1] in malignant) == (case.label == "malignant") for case in cohort.used)
    assert cohort.classes.names == ("benign", "malignant")


@needs_real_data
@pytest.mark.parametrize("by_series", [False, True])
def test_a_cbis_ddsm_crop_is_distinguished_from_its_mask_by_content(tmp_path, by_series):
    sheet = REAL_DATA / "sheets/cbis-ddsm/mass_case_description_test_set.csv"
    directory = "elsewhere" if by_series else "Mass-Test_P_00016_LEFT_CC_1"
    series = {"SeriesInstanceUID": "1.3.6.1.4.1.9590.100.1.2.30820586311062570442302321942433426184"}
    write_image(tmp_path / directory / "000000.dcm", np.eye(16, dtype=np.uint16), **series)
    write_image(tmp_path / directory / "000001.dcm", **series)
    assert [(c.path.name, c.patient_id) for c in load_test_cohort(tmp_path, sheet, crops=True).used] == [
        ("000001.dcm", "P_00016")
    ]
