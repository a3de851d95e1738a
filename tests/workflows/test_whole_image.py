import csv
import json
import re
import shutil
from html.parser import HTMLParser

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import mammo_tf
from mammo_tf import InputError
from mammo_tf.cli import main
from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.labels.classes import Classes
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.phantoms.dataset import write_dataset
from mammo_tf.reading.header import Header
from mammo_tf.runs.lineage import TrainingPatients
from support import QUICK_SETTINGS, draw_paper_form, find_phantom_mass, read_csv, write_image, write_rows

INJECTION_TEXT = "<script>alert(1)</script>$\\x$"


def find_mass_box(image):
    """Return the bounding box of the mass in the file `image` of `write_dataset`."""
    patient, side = re.search(r"(\d+)_([LR])", image).groups()
    rows, columns = find_phantom_mass(2 * int(patient) + (side == "R"), laterality=side, rows=256)
    return {"x0": columns.min(), "y0": rows.min(), "x1": columns.max() + 1, "y1": rows.max() + 1}


@pytest.fixture(scope="module")
def new_cohort(tmp_path_factory):
    """Eight new patients and four training patients of `run`, one of them under another id."""
    directory = tmp_path_factory.mktemp("others")
    write_dataset(directory, range(16, 28), rows=256)
    rows = [row | {"ward": INJECTION_TEXT} for row in read_csv(directory / "labels.csv")]
    write_rows(
        directory / "labels.csv",
        [row | {"patient_id": row["patient_id"].replace("016", "x")} for row in rows],
    )
    return directory


@pytest.fixture(scope="module")
def annotated_run(train, phantoms, tmp_path_factory):
    """A run with a box on every training mass. Test boxes are out of bounds, so using them would fail."""
    rows = [row for row in read_csv(phantoms / "split.csv") if row["label"] == "abnormal"]
    outside = {"x0": 900, "y0": 900, "x1": 950, "y1": 950}
    boxes = [
        {"image": r["image"]} | (outside if r["split"] == "test" else find_mass_box(r["image"])) for r in rows
    ]
    sheet = write_rows(tmp_path_factory.mktemp("boxes") / "lesions.csv", boxes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mammo_tf.classifiers.mil.simulated_training._SUFFICIENT_ANNOTATION_COUNT", 1)
        settings = {"view.size": [192, 128], "classifier.passes": 3}
        return train(
            labels=phantoms / "split.csv", lesions=sheet, sensitivity=0.8, settings=settings, figures=True
        )


def test_heat_maps_peak_in_the_mass_on_either_side_and_are_those_of_the_run(
    annotated_run, phantoms, tmp_path
):
    files = [phantoms / f"images/phantom0{name}.dcm" for name in ("16_L", "18_R")]
    with np.load(annotated_run.folder / "regions.npz") as regions:
        held_out = dict(zip(regions["image"], regions["heatmap"], strict=True))
    for prediction in mammo_tf.predict(files, model=annotated_run.model, heatmaps=tmp_path):
        np.testing.assert_allclose(prediction.heatmap, held_out[f"images/{prediction.image.name}"], atol=1e-3)
        overlay = np.asarray(Image.open(tmp_path / f"{prediction.image.stem}.png"), int)
        colour = (overlay[..., 0] - overlay[..., 2])[40:-40]  # without the legend
        y, x = np.add(np.unravel_index(colour.argmax(), colour.shape), (40, 0))
        row, column = np.unravel_index(prediction.heatmap.argmax(), prediction.heatmap.shape)
        left, top, right, bottom = prediction.box
        peak = left + (right - left) * (column + 0.5) / 8, top + (bottom - top) * (row + 0.5) / 12
        box = find_mass_box(prediction.image.name)
        assert box["x0"] - 4 <= peak[0] <= box["x1"] + 4
        assert box["y0"] - 4 <= peak[1] <= box["y1"] + 4
        assert np.median(prediction.heatmap) < 0.1
        assert np.hypot(x - peak[0], y - peak[1]) < 40
        x, y = np.reshape(prediction.findings[0].box, (2, 2)).mean(0)
        assert (box["x0"] <= x <= box["x1"], box["y0"] <= y <= box["y1"]) == (True, True)
    assert "froc" not in annotated_run.metrics  # its test images' boxes are faulty
    assert (
        json.loads((annotated_run.model / "model_card.json").read_text())["threshold_is_for_sensitivity"]
        == 0.8
    )


def test_evaluate_measures_the_findings_that_predict_writes(annotated_run, new_cohort, tmp_path):
    rows = [row for row in read_csv(new_cohort / "labels.csv") if row["label"] == "abnormal"]
    boxes = {row["image"]: find_mass_box(row["image"]) for row in rows}
    sheet = write_rows(tmp_path / "boxes.csv", [{"image": image} | box for image, box in boxes.items()])
    result = mammo_tf.evaluate_model(
        new_cohort, model=annotated_run.model, lesions=sheet, out=tmp_path / "out"
    )
    files = [new_cohort / row["image"] for row in read_csv(result.folder / "predictions.csv")]
    mammo_tf.predict(files, model=annotated_run.model, findings=tmp_path / "findings.csv")
    top_hits, false_positives = [], 0
    for row in read_csv(tmp_path / "findings.csv"):
        box = boxes.get(row["image"].removeprefix(f"{new_cohort}/"))
        x, y = ((int(row[f"{axis}0"]) + int(row[f"{axis}1"])) / 2 for axis in "xy")
        hit = bool(box) and box["x0"] <= x <= box["x1"] and box["y0"] <= y <= box["y1"]
        top_hits += [hit] if box and row["rank"] == "1" else []
        false_positives += row["shown"] == "true" and not hit
    froc = result.metrics["froc"]
    assert (froc["images"], froc["annotated_images"]) == (len(files), len(top_hits))
    assert froc["first_finding_hit_rate"]["value"] == pytest.approx(np.mean(top_hits))
    assert froc["shown"]["false_findings_per_image"] == pytest.approx(false_positives / len(files))
    assert "whose first finding is right" in ReportPage(result.folder / "report.html").text


def test_images_unlike_the_training_images_are_named(run, new_cohort, tmp_path):
    typical_paths = sorted((new_cohort / "images").iterdir())[8:]
    pixels = mammo_tf.read_mammogram(typical_paths[0]).pixels / 65535
    grainy = pixels * np.random.default_rng(0).uniform(0.7, 1, pixels.shape)
    write_image(tmp_path / "grainy", (grainy * 4095).astype(np.uint16))
    *predictions, outlier = mammo_tf.predict([*typical_paths, tmp_path / "grainy"], model=run.model)
    assert outlier.warning == "the image is unlike those that the model was trained on"
    assert sum(bool(prediction.warning) for prediction in predictions) <= 2


def test_predict_combines_views_as_evaluation_does(run, server, phantoms, png, tmp_path, capsys):
    files = sorted((phantoms / "images").iterdir())[:4]
    sides = [("a", "left"), ("A", "L"), ("a", "R"), ("b", "R")]
    rows = [{"File": f.name, "Patient ID": p, "Side": s} for f, (p, s) in zip(files, sides, strict=True)]
    arguments = ["predict", *map(str, files), "--server", server.address]
    sheet = ["--labels", str(write_rows(tmp_path / "who.csv", rows))]

    def run_predict(*options):
        assert main([*arguments, *options]) == 0
        return list(csv.DictReader(capsys.readouterr().out.splitlines()))

    a, b, c, d = (float(row["p_abnormal"]) for row in run_predict("--heatmaps", str(tmp_path / "heat")))
    assert len(list((tmp_path / "heat").glob("*.png"))) == 4
    thresholds = json.loads((run.model / "model_card.json").read_text())["thresholds_by_level"]
    for level, expected in {"breast": [max(a, b), c, d], "patient": [max(a, b, c), d]}.items():
        rows = run_predict("--by", level, *sheet)
        assert [float(row["p_abnormal"]) for row in rows] == pytest.approx(expected, abs=1e-6)
        assert [row["prediction"] == "abnormal" for row in rows] == [p >= thresholds[level] for p in expected]
    assert [row["patient_id"] for row in run_predict("--by", "patient")] == ["phantom000", "phantom001"]
    assert main(["predict", str(png), *arguments[1:], "--by", "patient"]) == 0
    assert "there is no patient id" in capsys.readouterr().out


class ReportPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_lists_the_thresholds_that_produced_its_figures(run):
    thresholds, page = run.metrics["image"]["fold_thresholds"], ReportPage(run.folder / "report.html")
    assert len(set(thresholds)) == 3
    for row in read_csv(run.folder / "predictions.csv"):
        threshold = thresholds[int(row["fold"]) - 1]
        assert (float(row["p_abnormal"]) >= threshold) == (row["prediction"] == "abnormal")
        assert f"threshold of fold {row['fold']}{threshold:.3f}" in page.text
    assert "threshold of the exported model, not used above" in page.text


def test_evaluate_counts_only_new_patients_and_its_report_has_no_patient_ids(run, new_cohort, tmp_path):
    rows = read_csv(new_cohort / "labels.csv")
    rows[-1]["label"] = "abnormal"  # a misclassification for the report
    sheet = write_rows(tmp_path / "labels.csv", rows)
    result = mammo_tf.evaluate_model(
        new_cohort, labels=sheet, model=run.model, out=tmp_path / "out", subgroups=["ward"]
    )
    scored = read_csv(result.folder / "predictions.csv")
    assert {row["patient_id"] for row in scored} == {f"phantom0{n}" for n in range(20, 28)}
    [prediction] = mammo_tf.predict(new_cohort / scored[0]["image"], model=run.model)
    assert float(scored[0]["p_abnormal"]) == pytest.approx(prediction.probabilities["abnormal"], abs=1e-6)
    page = ReportPage(result.folder / "report.html")
    for text in (INJECTION_TEXT, "too small to tell", "calibrated on are not counted: 4", "Image 1"):
        assert text in page.text
    assert f"mammo, version 1 (digest {prediction.model_digest[:12]})" in page.text
    assert "threshold of fold" not in page.text
    assert not re.search(rf"phantom0|{tmp_path.parent}", page.text)
    assert "script" not in page.tags
    assert {url[:15] for url in page.urls} == {"data:image/svg+", "data:image/jpeg"}
    assert rows[-1]["image"] in [row["image"] for row in read_csv(result.folder / "aliases.csv")]


def test_evaluate_rejects_the_training_cohort_and_warns_when_it_cannot_check(
    run, phantoms, new_cohort, tmp_path
):
    options = {"model": run.model, "out": tmp_path / "out"}
    with pytest.raises(InputError, match="trained on every one"):
        mammo_tf.evaluate_model(phantoms, **options)
    with pytest.raises(InputError, match="model's classes are normal, abnormal"):
        mammo_tf.evaluate_model(new_cohort, classes={"a": ["normal"], "b": ["abnormal"]}, **options)
    unknown_model = shutil.copytree(run.model, tmp_path / "far/away/1")
    card = json.loads((unknown_model / "model_card.json").read_text())
    (unknown_model / "model_card.json").write_text(json.dumps(card | {"created": "elsewhere"}))
    result = mammo_tf.evaluate_model(new_cohort, model=unknown_model, out=tmp_path / "out")
    assert result.metrics["test_patients"] == 12
    assert "nothing checked that these patients are new" in ReportPage(result.folder / "report.html").text


def test_a_run_starts_from_an_earlier_one_and_inherits_its_patients(run, train, new_cohort, monkeypatch):
    with pytest.raises(InputError, match=r"its network\.blocks is"):
        train(new_cohort, start_from=run.folder, settings={"network.blocks": [2]})
    monkeypatch.setattr("mammo_tf.classifiers.mil.head_training._LEARNING_RATE", 1e-9)
    adapted = train(new_cohort, start_from=run.folder, graph=False, settings={"evaluation.test_share": 0.25})
    before, after = (load_file(source_run.folder / "network.safetensors") for source_run in (run, adapted))
    for name in sorted(before)[:-1]:  # the last is the matched filter, which is blended
        np.testing.assert_allclose(after[name], before[name], atol=1e-5)
    assert adapted.record["left_out"] == {"the model was trained or calibrated on this patient": 8}
    assert len(json.loads((adapted.folder / "trained_on.json").read_text())["patients"]) == 20 + 6


def test_a_patient_is_matched_by_header_id_and_by_the_id_of_a_dropped_duplicate():
    def make_cohort(*rows):
        cases = [
            Case(n, None, id_, "a", identity=identity, header=Header(header_id))
            for n, (id_, identity, header_id) in enumerate(rows)
        ]
        return Cohort(cases, Classes(("a", "b"), ordered=True))

    trained = make_cohort(
        ("A", "p", ""), ("B", "p", ""), ("C", "q", "H1"), ("D", "r", "H0"), ("E", "s", "H0")
    )
    trained.drop_duplicates()
    test_cohort = make_cohort(("b", "t", ""), ("H1", "u", ""), ("X", "v", "C"), ("Y", "w", "H0"))
    assert TrainingPatients.from_cohort(trained, range(4)).exclude_from(test_cohort) == 3
    assert [case.patient_id for case in test_cohort.used] == ["Y"]


def test_an_unreachable_sensitivity_is_rejected_before_any_image_is_read(train):
    with pytest.raises(InputError, match="needs 19 positive patients"):
        train(sensitivity=0.95)


def test_a_sweep_chooses_on_validation_patients(phantoms, tmp_path, monkeypatch):
    from mammo_tf.classifiers.classifier import Classifier

    monkeypatch.setattr("mammo_tf.runs.blessing._verify_export", lambda *_: None)
    scored, predict = [], Classifier.predict
    monkeypatch.setattr(
        Classifier, "predict", lambda *arguments: scored.append(set(arguments[2])) or predict(*arguments)
    )
    options = {"labels": phantoms / "split.csv", "settings": QUICK_SETTINGS, "export": tmp_path / "model"}
    sweep = mammo_tf.sweep_settings(
        phantoms, vary={"classifier.passes": [1, 2]}, ratios=[(7, 3), (5, 5)], out=tmp_path / "out", **options
    )
    scored.pop()  # the rows on which the export is verified
    assert [len(rows) for rows in scored] == [10, 16, 10, 16, 8]
    assert (
        [min(rows) >= 32 for rows in scored] == [max(rows) >= 32 for rows in scored] == [False] * 4 + [True]
    )
    rows = read_csv(sweep.folder / "sweep.csv")
    means = {n: np.mean([float(r["auc"]) for r in rows if r["classifier.passes"] == str(n)]) for n in (1, 2)}
    assert sweep.best == {"classifier.passes": max(means, key=means.get)}
    assert f"passes = {max(means, key=means.get)}" in (sweep.run.folder / "pipeline.toml").read_text()
    assert EventAccumulator(str(sweep.folder / "tensorboard/trial-4")).Reload().PluginTagToContent("hparams")
    with pytest.raises(InputError, match="same test patients"):
        mammo_tf.sweep_settings(phantoms, vary={"seed": [1, 2]})
    with pytest.raises(InputError, match=r"augment\.jitter_degrees has no effect"):
        mammo_tf.sweep_settings(phantoms, vary={"augment.jitter_degrees": [5, 15]})


def test_a_second_network_is_tuned_on_masks_and_exported(train, phantoms, tmp_path):
    rows = read_csv(phantoms / "split.csv")
    for row in rows:
        mask = np.zeros((256, 192), np.uint8)
        if row["label"] == "abnormal":
            box = find_mass_box(row["image"])
            mask[box["y0"] : box["y1"], box["x0"] : box["x1"]] = 255
        row["mask"] = tmp_path / f"{row['image'][7:]}.png"
        if row["split"] == "train":
            row["mask"].write_bytes(imagecodecs.png_encode(mask))
    settings = {"training.fine_tune": "last-block", "training.epochs": 2, "training.validation_share": 0.3}
    run = train(labels=write_rows(tmp_path / "masks.csv", rows), settings=settings)
    scored = read_csv(run.folder / "predictions.csv")
    predictions = mammo_tf.predict([phantoms / row["image"] for row in scored], model=run.model)
    served = [prediction.probabilities["abnormal"] for prediction in predictions]
    assert served == pytest.approx([float(row["p_abnormal"]) for row in scored], abs=1e-4)
    assert set(load_file(run.folder / "network.safetensors")) >= {"heads/0000", "tuned/0000"}
    rows[0]["mask"].unlink()
    with pytest.raises(InputError, match="files that are not there"):
        train(labels=tmp_path / "masks.csv")


def test_the_report_shows_no_burned_in_text_and_counts_special_cases(run, tmp_path, capsys):
    rows = []
    for n in range(8):
        pixels = make_phantom(200 + n, mass=n % 2 == 0, rows=256).pixels
        tags = {"BurnedInAnnotation": "YES", "BreastImplantPresent": "YES" if n == 1 else "NO"}
        write_image(
            tmp_path / str(n), draw_paper_form() if n == 7 else 4095 - pixels if n < 2 else pixels, **tags
        )
        label = "unknown" if n == 6 else ("normal", "abnormal")[n % 2]  # inverted, to cause errors
        rows.append({"image": n, "patient_id": (0, 1, 2, 3, 4, 5, 0, 1)[n], "label": label})
    write_rows(tmp_path / "labels.csv", rows)
    assert main(["evaluate", str(tmp_path), "--model", str(run.model), "--out", str(tmp_path / "out")]) == 0
    assert "2 images were inverted" in capsys.readouterr().out
    page = ReportPage(tmp_path / "out/report.html")
    assert {url[:15] for url in page.urls} == {"data:image/svg+"}
    for text in ("may hold burned-in text", "That applies to 1", "looks like a form"):
        assert text in page.text
    assert re.search(r"implant\s+no5.*\s+yes1", page.text)
