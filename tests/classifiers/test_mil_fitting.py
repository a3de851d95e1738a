import json

import numpy as np
import pytest

from mammo_tf.classifiers.findings import KINDS, decode_findings
from mammo_tf.classifiers.mil import fitting
from mammo_tf.classifiers.mil.guided_training import CANDIDATE_COUNT, select_candidates
from mammo_tf.classifiers.mil.head_training import HeadTrainer
from mammo_tf.classifiers.mil.sources import ImageSummary, LesionScale
from mammo_tf.cohort.cases import Labels
from mammo_tf.cohort.splits import draw_inner_folds
from mammo_tf.framework import tf
from mammo_tf.labels.classes import Classes
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.transforms.content import check_image
from mammo_tf.transforms.model_input import make_breast_input
from support import read_csv, write_image, write_rows


@pytest.mark.parametrize("patients_in_a_class", [2, 3, 5, 9])
def test_out_of_fold_scores_come_only_from_members_that_never_saw_the_patient(patients_in_a_class):
    patients = np.random.default_rng(0).permutation(np.arange(4 * patients_in_a_class) // 2)
    labels = Labels.from_complete_exams(
        Classes(("a", "b"), True), patients % 2, patients, np.full(len(patients), "")
    )
    folds = draw_inner_folds(labels, np.arange(len(labels)), 0)
    is_in_training = np.stack(
        [np.isin(patients, patients[fold.train]) for fold in fitting.get_member_folds(folds)], 1
    )
    # Each member's peak is the image's index, plus 1000 if the member was trained on that patient.
    peaks = np.arange(len(labels))[:, None] + np.where(is_in_training, 1000.0, 0)
    summary = ImageSummary(*[peaks] * len(ImageSummary._fields))
    assert fitting.score_out_of_fold(ImageSummary.average_peaks, summary, folds).tolist() == list(
        range(len(labels))
    )


@pytest.mark.slow
def test_a_large_cohort_is_sampled_by_patient_and_keeps_its_class_rates(train, tmp_path, monkeypatch):
    rows, recorded_targets, train_heads = [], [], HeadTrainer.train
    for n in range(220):
        write_image(tmp_path / str(n), make_phantom(n, rows=96).pixels)
        label, split = "abnormal" if n % 20 < 2 else "normal", "train" if n < 180 else "test"
        rows.append({"image": n, "patient_id": n // 2, "label": label, "split": split})
    write_rows(tmp_path / "labels.csv", rows)
    monkeypatch.setattr(
        HeadTrainer,
        "train",
        lambda *arguments: recorded_targets.append(arguments[1:3]) or train_heads(*arguments),
    )
    run = train(tmp_path, settings={"classifier.most_images": 100}, graph=False)
    [(targets, member_mask)] = recorded_targets
    real_rows = np.array([sample.row for sample in targets.samples if not sample.simulated])
    assert (len(real_rows), real_rows.max() < 180, np.sum(real_rows % 20 < 2)) == (100, True, 18)
    assert set(np.bincount(real_rows // 2)) == {0, 2}
    for sample, members in zip(targets.samples, member_mask, strict=True):
        assert (members.sum(), members.tolist()) == (
            4,
            member_mask[real_rows.tolist().index(sample.row ^ 1)].tolist(),
        )
    # The labels are noise, so the probabilities are near the cohort's rate of 10%, not the sample's 18%.
    probabilities = [float(row["p_abnormal"]) for row in read_csv(run.folder / "predictions.csv")]
    assert (len(probabilities), np.mean(probabilities)) == (40, pytest.approx(0.1, abs=0.04))
    assert "a sample of about 100 images" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("side", "LR")
def test_calcifications_are_mirrored_with_the_breast_and_back_in_the_heat_map_and_the_findings(side):
    phantom = make_phantom(99, cluster=True, rows=900, height_mm=240, laterality=side)
    prepared = make_breast_input(
        check_image(tf.constant(phantom.pixels)), (192, 128), cropped=True, finder_grid=(12, 8)
    )
    x0, y0, x1, y1 = prepared.box.numpy()
    row, column = (phantom.cluster[1] - y0) / (y1 - y0) * 12, (phantom.cluster[0] - x0) / (x1 - x0) * 8

    def find_peak(grid):
        return np.add(np.unravel_index(np.argmax(grid), (12, 8)), 0.5)

    assert find_peak(prepared.calcifications) == pytest.approx(
        [row, 8 - column if side == "R" else column], abs=1
    )
    batch = tf.nest.map_structure(lambda tensor: tensor[None], prepared)
    logits = LesionScale(0, 1)(tf.fill([1, 12, 8], -30.0), batch.calcifications)
    outputs = decode_findings(logits, tf.ones([1, 12, 8, 2, 2]), batch)
    assert find_peak(outputs["heatmap"]) == pytest.approx([row, column], abs=1)
    assert outputs["finding_kinds"][0, 0] == 1 + KINDS.index("calcification")
    assert np.reshape(outputs["finding_boxes"][0, 0], (2, 2)).mean(0) == pytest.approx(
        phantom.cluster[:2], abs=40
    )


@pytest.mark.parametrize(("stated_mm", "searched"), [(0.0, False), (0.2, True), (0.5, False)])
def test_the_cluster_finder_uses_the_stated_spacing(stated_mm, searched):
    pixels = make_phantom(99, cluster=True, rows=600, height_mm=120).pixels
    prepared = make_breast_input(
        check_image(tf.constant(pixels)), (192, 128), cropped=True, stated_mm=stated_mm, finder_grid=(12, 8)
    )
    assert float(prepared.spacing_mm) == pytest.approx(stated_mm or 240 / 600)
    assert (np.max(prepared.calcifications) > 0) == searched


@pytest.mark.slow
def test_the_cluster_finder_raises_the_auc_on_calcifications(train, tmp_path):
    rows = []
    for n in range(24):
        pixels = make_phantom(
            n, cluster=n % 2 == 1, rows=900, height_mm=240, laterality="LR"[n // 2 % 2]
        ).pixels
        write_image(tmp_path / str(n), pixels)
        label, split = ("normal", "abnormal")[n % 2], "train" if n < 12 else "test"
        rows.append({"image": n, "patient_id": n, "label": label, "split": split})
    write_rows(tmp_path / "labels.csv", rows)
    runs = [
        train(tmp_path, settings={"classifier.calcifications": is_enabled}, graph=False)
        for is_enabled in (True, False)
    ]
    auc_with_finder, auc_without_finder = (run.metrics["image"]["auc"]["value"] for run in runs)
    assert auc_with_finder > max(0.9, auc_without_finder + 0.1)
    assert json.loads((runs[0].model / "model_card.json").read_text())["settings"][
        "classifier.calcifications"
    ]


@pytest.mark.parametrize("seed", range(5))
def test_candidates_hold_the_most_suspicious_patches_of_the_breast(seed):
    mass = np.random.default_rng(seed).normal(size=(16, 10))
    tissue, indices = np.ones((16, 10)), np.arange(160).reshape(16, 10)
    tissue[:, 7:], mass[:, 7:] = 0, 9
    candidates = select_candidates({"mass": mass, "tissue": tissue, "features": indices}, seed)
    top_indices = np.argsort(np.where(tissue, -mass, np.inf), None)[:24]
    assert set(top_indices) <= set(candidates["features"].ravel())
    assert (len(set(candidates["features"].ravel())), candidates["tissue"].min()) == (CANDIDATE_COUNT, 1)
    assert (candidates["mass"] == mass.ravel()[candidates["features"]]).all()
