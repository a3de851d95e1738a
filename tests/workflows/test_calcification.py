import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import mammo_tf
from mammo_tf import InputError
from mammo_tf.classifiers.svm.figures import compute_occlusion_maps
from mammo_tf.phantoms.breast import crop_tissue, make_phantom
from support import POOLED_SETTINGS, read_csv, write_image, write_rows

SMALL_SETTINGS = {"view.size": [64, 64], "network.orientations": 1}


@pytest.fixture(scope="module")
def calcification_run(train, clusters):
    return train(clusters, pipeline="calcification", settings=SMALL_SETTINGS, folds=2, figures=True)


def test_the_table_has_the_papers_ten_sets_and_serves_one_of_four(calcification_run):
    rows = read_csv(calcification_run.folder / "feature_sets.csv")
    assert list(rows[0])[:2] == ["feature_set", "auc"]
    assert len({row["feature_set"] for row in rows}) == 10
    servable = [row for row in rows if row["feature_set"] == "cnn" or "filtered" in row["feature_set"]]
    [served] = [row for row in rows if row["served"] == "true"]
    assert served == max(servable, key=lambda row: float(row["inner_auc"]))
    for row in rows:
        assert float(row["difference"]) == pytest.approx(float(row["auc"]) - float(rows[0]["auc"]), abs=1e-6)
        assert float(row["difference_low"]) <= float(row["difference"]) <= float(row["difference_high"])
    assert {path.name for path in (calcification_run.folder / "figures").iterdir()} == {
        "tsne.png",
        "occlusion.png",
    }
    assert "features2.tsv" in (calcification_run.folder / "tensorboard/projector_config.pbtxt").read_text()


def test_images_without_a_cluster_count_and_get_the_training_rate(calcification_run, clusters):
    rows = read_csv(calcification_run.folder / "predictions.csv")
    assert (len(rows), calcification_run.metrics["not_found"]) == (40, 4)
    auc = roc_auc_score(
        [row["label"] == "abnormal" for row in rows], [float(row["p_abnormal"]) for row in rows]
    )
    assert calcification_run.metrics["image"]["auc"]["value"] == pytest.approx(auc)
    without_cluster, with_cluster = mammo_tf.predict(
        [clusters / "9.png", clusters / "0.png"], model=calcification_run.model, pixel_spacing_mm=0.2
    )
    assert (
        without_cluster.found,
        without_cluster.box,
        with_cluster.found,
        with_cluster.spacing_estimated,
    ) == (False, (0, 0, 0, 0), True, False)
    assert without_cluster.probabilities["abnormal"] == pytest.approx((0 + 2 * 0.5) / (4 + 2))


def test_boxes_of_test_images_are_never_used(train, clusters, tmp_path):
    def train_and_predict(name, images):
        boxes = [{"image": f"{n}.png", "x0": 10, "y0": 120, "x1": 30, "y1": 140} for n in images]
        sheet = write_rows(tmp_path / name, boxes)
        run = train(
            clusters,
            labels=clusters / "split.csv",
            lesions=sheet,
            pipeline="calcification",
            settings=SMALL_SETTINGS,
            graph=False,
        )
        return read_csv(run.folder / "predictions.csv")

    assert (
        train_and_predict("all.csv", range(40))
        == train_and_predict("training.csv", range(32))
        != train_and_predict("one.csv", [0])
    )


def test_the_model_card_declares_a_crop_model(train, clusters):
    settings = SMALL_SETTINGS | {"evaluation.test_share": 0.25}
    run = train(clusters, pipeline="calcification", crops=True, settings=settings, graph=False)
    assert json.loads((run.model / "model_card.json").read_text())["takes_crops"]
    assert run.metrics["test_patients"] == 5


def test_a_bad_lesion_sheet_is_rejected(train, clusters, tmp_path):
    for row, message in [(["0.png", 9, 9, 3, 20], "x0 below x1"), (["x.png", 1, 1, 9, 9], "No image in")]:
        sheet = write_rows(
            tmp_path / "boxes.csv", [dict(zip(["image", "x0", "y0", "x1", "y1"], row, strict=True))]
        )
        with pytest.raises(InputError, match=message):
            train(clusters, lesions=sheet, pipeline="calcification", settings=SMALL_SETTINGS)


def test_occlusion_finds_the_region_that_activates_a_neuron():
    image = np.full((90, 90, 1), 0.5)
    image[22:28, 72:78] = 1
    maps = compute_occlusion_maps(lambda images: images.max(axis=(1, 2)), image, [0])
    assert np.unravel_index(maps.argmax(), maps.shape) == (2, 7, 0)
    assert not maps[5:].any()


def test_spacing_has_the_same_precedence_in_predict_as_in_training(calcification_run, clusters, tmp_path):
    pixels = mammo_tf.read_mammogram(clusters / "0.png").pixels
    for name, spacing in {"a": [0.19] * 2, "b": [0.19] * 2, "c": None}.items():
        write_image(tmp_path / name, pixels, PixelSpacing=spacing)
    sheet = write_rows(tmp_path / "sheet.csv", [{"image": "a", "pixel_spacing_mm": 0.18}])
    predictions = mammo_tf.predict(
        tmp_path, model=calcification_run.model, labels=sheet, pixel_spacing_mm=0.21
    )
    assert [prediction.spacing_mm for prediction in predictions] == pytest.approx([0.18, 0.19, 0.21])


def test_a_model_of_crops_rejects_a_whole_mammogram(train, png, tmp_path):
    rows = []
    for index in range(12):
        write_image(tmp_path / f"{index}.dcm", crop_tissue(make_phantom(index, rows=320)))
        label, split = ("benign", "malignant")[index % 2], "train" if index < 8 else "test"
        rows.append({"image": f"{index}.dcm", "patient_id": index + 1, "label": label, "split": split})
    write_rows(tmp_path / "labels.csv", rows)
    run = train(tmp_path, POOLED_SETTINGS | {"augment.copies": 1}, crops=True, checked=True, force=True)
    predictor = mammo_tf.Predictor(model=run.model)
    crop, whole_image = predictor.predict([tmp_path / "0.dcm", png])
    assert (crop.error, predictor.scorer.describe_model().classes) == ("", ("benign", "malignant"))
    assert "trained on lesion crops" in whole_image.error
