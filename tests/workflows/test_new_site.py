"""Calibrating, comparing, and measuring on cohorts that lack a class."""

import json
import re
import tomllib

import numpy as np
import pydicom
import pytest
from sklearn.metrics import roc_auc_score

import mammo_tf
from mammo_tf import InputError
from mammo_tf.cli import main
from mammo_tf.evaluation.levels import count_incomplete
from mammo_tf.phantoms.dataset import write_dataset
from mammo_tf.workflows.external_cohort import ExportedModel
from support import POOLED_SETTINGS, read_csv, write_rows


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """22 new patients, of whom 11 have a mass. normal.csv lists the others."""
    directory = tmp_path_factory.mktemp("site")
    write_dataset(directory, range(100, 122), rows=256)
    rows = read_csv(directory / "labels.csv")
    abnormal_ids = {row["patient_id"] for row in rows if row["label"] == "abnormal"}
    write_rows(directory / "normal.csv", [row for row in rows if row["patient_id"] not in abnormal_ids])
    return directory


def test_a_calibrated_version_meets_its_target_and_records_its_patients(
    run, site, phantoms, tmp_path, capsys
):
    export, arguments = (
        tmp_path / "export",
        ["calibrate", str(site), f"--model={run.model}", "--specificity=90%"],
    )
    assert main([*arguments, f"--export={export}", f"--out={tmp_path / 'run'}"]) == 0
    assert "too small to set the specificity closely" in capsys.readouterr().out
    predictor, ground_truth = mammo_tf.Predictor(model=export), read_csv(site / "labels.csv")
    predictions = list(predictor.predict(site / row["image"] for row in ground_truth))
    normal = np.array([row["label"] == "normal" for row in ground_truth])
    assert (
        sum(prediction.prediction != "normal" for prediction in np.array(predictions)[normal]) == 2
    )  # of 33
    scores = np.array([prediction.probabilities["abnormal"] for prediction in predictions])
    assert scores.mean() == pytest.approx(0.25, abs=1e-3)
    assert [bool(prediction.marks) for prediction in predictions] == list(
        scores >= max(predictions[0].thresholds.values())
    )
    exams = predictor.predict_exams(site / "images").get_exam_results()
    assert {(exam.has_marks, exam.is_suspicious) for exam in exams} == {(False, False), (True, True)}
    assert predictions[0].heatmap.ndim == 2
    calibration = json.loads((tmp_path / "run/calibration.json").read_text())
    assert predictions[0].thresholds["patient"] == pytest.approx(calibration["patient"]["threshold"])
    assert "phantom1" not in (export / "1/model_card.json").read_text()

    assert main([*arguments, f"--model={export}", f"--export={export}", f"--out={tmp_path / 'run'}"]) == 0
    assert not (export / "2").exists()
    for data_directory in (site, phantoms):
        with pytest.raises(InputError, match="every one of these patients"):
            mammo_tf.evaluate_model(data_directory, model=export, out=tmp_path / "unused")
    # The same patients may set other thresholds. An unknown model is replaced only with force.
    other_export = tmp_path / "other"
    (other_export / "1").mkdir(parents=True)
    recalibrated = mammo_tf.calibrate_model(
        site, model=export, export=other_export, sensitivity=0.9, out=tmp_path / "again"
    )
    assert (recalibrated.held_back, recalibrated.metrics["image"]["sensitivity"]["value"]) == (True, 1)


def test_calibrate_rejects_reversed_labels(run, site, tmp_path, capsys):
    opposite = {"normal": "abnormal", "abnormal": "normal"}
    rows = [row | {"label": opposite[row["label"]]} for row in read_csv(site / "labels.csv")[:20]]
    sheet = write_rows(tmp_path / "reversed.csv", rows)
    options = [f"--labels={sheet}", f"--model={run.model}", "--sensitivity=0.8", f"--out={tmp_path / 'run'}"]
    assert main(["calibrate", str(site), *options, f"--export={tmp_path / 'export'}"]) == 2
    assert "probably reversed" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "export").exists()


def test_normal_exams_alone_set_the_built_in_models_recall_rate(builtin, site, tmp_path):
    options = {"model": "builtin", "labels": site / "normal.csv", "export": tmp_path / "export"}
    for target, message in (
        ({"specificity": 0.95}, "at least 19 patients"),
        ({"sensitivity": 0.9}, "it has 0"),
    ):
        with pytest.raises(InputError, match=message):
            mammo_tf.calibrate_model(site, **options, **target)
    result = mammo_tf.calibrate_model(site, **options, out=tmp_path / "run")
    assert (result.metrics["aim"], result.metrics["probabilities_refitted"]) == ({"specificity": 0.9}, False)
    files = [site / row["image"] for row in read_csv(site / "normal.csv")]
    predictions = mammo_tf.predict(files, model=result.model)
    assert sum(prediction.prediction == "suspicious" for prediction in predictions) == 1  # of 22
    for prediction, uncalibrated in zip(predictions, builtin.predict(files), strict=True):
        assert prediction.probabilities == pytest.approx(uncalibrated.probabilities, abs=1e-6)
        assert bool(prediction.marks) == (
            prediction.probabilities["suspicious"] >= max(prediction.thresholds.values())
        )
        assert "no probabilities" in prediction.calibration_note != uncalibrated.calibration_note
        assert prediction.model_digest != uncalibrated.model_digest


def test_labels_take_the_models_order_of_classes(run, site, tmp_path):
    def read_labels(classes, sheet=None):
        return (
            ExportedModel.find(run.model, None, tmp_path)
            .read_cohort(site, sheet, {"classes": classes}, crops=False)[0]
            .build_labels()
        )

    assert count_incomplete(read_labels({"normal": ["normal"]}))["patient"]["not_counted"] == 11
    rows = read_csv(site / "labels.csv")
    write_rows(sheet := tmp_path / "twice.csv", rows + [row | {"label": "normal"} for row in rows])
    assert read_labels({"abnormal": ["abnormal"], "normal": ["normal"]}, sheet).targets.sum() == 11

    abnormal_ids = {row["patient_id"] for row in rows if row["label"] == "abnormal"}
    write_rows(sheet, [row for row in rows if row["patient_id"] in abnormal_ids])
    with pytest.raises(InputError, match="with an exam outside the class 'abnormal', and it has 0"):
        mammo_tf.calibrate_model(site, labels=sheet, model=run.model, export=tmp_path, specificity=0.9)


def test_a_cohort_of_one_class_gives_its_sensitivity(run, site, tmp_path):
    rows = [row | {"label": "malignant"} for row in read_csv(site / "labels.csv") if row["label"] != "normal"]
    write_rows(sheet := tmp_path / "cancers.csv", rows)
    options = {"labels": sheet, "model": run.model, "out": tmp_path / "out"}
    with pytest.raises(InputError, match="has malignant"):
        mammo_tf.evaluate_model(site, **options)
    result = mammo_tf.evaluate_model(site, **options, classes={"abnormal": ["malignant"]})
    sensitivity = np.mean(
        [row["prediction"] == "abnormal" for row in read_csv(result.folder / "predictions.csv")]
    )
    assert (result.metrics["image"]["sensitivity"]["value"], result.metrics["image"]["auc"]["value"]) == (
        sensitivity,
        None,
    )
    assert "That is its sensitivity" in (result.folder / "report.html").read_text()


def test_compare_pairs_the_runs_and_reports_that_one_had_boxes(run, train, phantoms, tmp_path, capsys):
    rows = [row for row in read_csv(phantoms / "labels.csv") if row["label"] == "abnormal"]
    write_rows(boxes := tmp_path / "boxes.csv", [row | {"x": 60, "y": 90, "w": 60, "h": 60} for row in rows])
    annotated_run = train(labels=phantoms / "split.csv", lesions=boxes, graph=False)
    assert main(["compare", str(run.folder), str(annotated_run.folder), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    tables = [
        {row["image"]: row for row in read_csv(compared_run.folder / "predictions.csv")}
        for compared_run in (run, annotated_run)
    ]
    ground_truth = [row["label"] == "abnormal" for row in tables[1].values()]
    aucs = [
        roc_auc_score(ground_truth, [float(t[image]["p_abnormal"]) for image in tables[1]]) for t in tables
    ]
    assert (result["patients"], result["image"]["auc"]["value"]) == (4, pytest.approx(aucs[1] - aucs[0]))
    for level in ("image", "breast", "patient"):
        expected = {
            name: annotated_run.metrics[level][name]["value"] for name in ("auc", "accuracy", "brier_score")
        }
        assert {name: result["second"][level][name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert result["differences"]["annotated_training_images"] == {"first": 0, "second": 8}
    assert "image labels alone" in (run.folder / "report.html").read_text()
    assert "boxes or masks of 8 images" in (annotated_run.folder / "report.html").read_text()
    assert (
        tomllib.loads((annotated_run.folder / "pipeline.toml").read_text())["annotations"]["use"]
        == "required"
    )
    with pytest.raises(InputError, match="Give them with --lesions"):
        train(pipeline=annotated_run.folder / "pipeline.toml")

    self_comparison = mammo_tf.compare_runs(run.folder, run.folder)
    assert (self_comparison["differences"], set(self_comparison["patient"]["sensitivity"].values())) == (
        {},
        {0},
    )
    assert main(["compare", str(run.folder), str(annotated_run.folder)]) == 0
    assert main(["compare", str(run.folder), str(phantoms)]) == 2


def test_the_report_of_a_graded_cohort_lists_the_exclusions(train, site, tmp_path):
    """Three classes, a sensitivity for the most severe, and many images in no class."""
    rows = read_csv(site / "labels.csv")
    for index, row in enumerate(rows):
        row["birads"] = "5" if row.pop("label") == "abnormal" else "1" if index % 4 < 2 else "2"
        row["age"] = f"{40 + index // 2:03d}Y"
    write_dataset(tmp_path, range(200, 212), rows=256)
    for row in read_csv(tmp_path / "labels.csv"):
        rows.append(
            {"image": tmp_path / row["image"], "patient_id": row["patient_id"], "birads": "3", "age": ""}
        )
    write_rows(sheet := tmp_path / "graded.csv", rows)
    classes = {"negative": [1], "benign": [2], "positive": [4, 5]}
    options = {"classes": classes, "sensitivity": 0.8, "folds": 2, "checked": True, "figures": True}
    run = train(site, POOLED_SETTINGS, labels=sheet, **options)
    page = re.sub(r"\s+", " ", re.sub(r"<.*?>", " ", (run.folder / "report.html").read_text()))
    for text in (
        "positive : BI-RADS 5",
        "24 images with BI-RADS 3 were left out, and 44 were used",
        "Left out: 24 24 images with BI-RADS 3",
        "which name 34 patients",
        "12 patients have no image left",
        "called positive BI-RADS 3 24 ",
        "quadratic kappa",
        "age under 45",
        "A logistic regression classified",
    ):
        assert text in page
    predictor = mammo_tf.Predictor(model=run.model)
    for prediction in predictor.predict(site / "images"):
        is_positive = prediction.probabilities["positive"] >= prediction.thresholds["image"]
        assert (prediction.prediction == "positive") == is_positive
    assert prediction.thresholds["image"] != 0.5


def test_images_in_memory_get_the_prediction_of_their_file(builtin, site):
    path = site / "images/phantom100_L.dcm"
    dicom, mammogram = pydicom.dcmread(path), mammo_tf.read_mammogram(path)
    images = [dicom, mammogram, mammogram.pixels, mammogram.pixels / 65535, path]
    *predictions, expected = builtin.predict(images, pixel_spacing_mm=mammogram.spacing_mm)
    for index, prediction in enumerate(predictions):
        assert (prediction.image.name, prediction.findings) == (f"image-{index}", expected.findings)
        assert (prediction.probabilities, prediction.warnings) == (expected.probabilities, expected.warnings)
        np.testing.assert_array_equal(prediction.heatmap, expected.heatmap)
    assert dicom == pydicom.dcmread(path) and expected.heatmap.shape == (32, 20)
    assert len(list(builtin.predict(mammogram.pixels))) == 1
    invalid_images = [
        np.ones((2, 99, 99)),
        mammogram.pixels * 1.0,
        pydicom.dcmread(path, stop_before_pixels=True),
    ]
    for prediction, cause in zip(
        builtin.predict(invalid_images), ("as a list", "0 to 1", "no pixels"), strict=True
    ):
        assert cause in prediction.error
    with pytest.raises(InputError, match="got int"):
        builtin.predict([path, 3])
