import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, roc_auc_score
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import mammo_tf
from mammo_tf import InputError
from mammo_tf.classifiers import pooled
from mammo_tf.classifiers.mil import MilEstimator
from mammo_tf.classifiers.registry import ESTIMATORS
from support import POOLED_SETTINGS, read_csv, read_scores, write_rows


def get_mtimes(*directories):
    return {
        path: path.stat().st_mtime_ns
        for directory in directories
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def test_the_metrics_are_those_of_the_held_out_predictions(run):
    rows = read_csv(run.folder / "predictions.csv")
    labels = [row["label"] for row in rows]
    assert len(rows) == 40
    assert len({(row["patient_id"], row["fold"]) for row in rows}) == 20
    image = run.metrics["image"]
    assert image["auc"]["value"] == pytest.approx(
        roc_auc_score(np.equal(labels, "abnormal"), [*read_scores(run.folder).values()])
    )
    assert image["accuracy"]["value"] == pytest.approx(
        accuracy_score(labels, [row["prediction"] for row in rows])
    )
    assert image["auc"]["value"] > 0.8  # the phantoms' masses have high contrast
    assert [run.metrics[level]["count"] for level in ("breast", "patient")] == [40, 20]


def test_a_run_is_private_and_its_shareable_files_hold_no_patient_ids(run):
    assert run.folder.stat().st_mode & 0o077 == 0
    assert (run.model / "saved_model.pb").stat().st_mode & 0o004
    for path in [*get_mtimes(run.model, run.folder / "tensorboard"), run.folder / "report.html"]:
        assert b"phantom0" not in path.read_bytes()
        assert str(run.folder.parent.parent).encode() not in path.read_bytes()


def test_tensorboard_holds_every_kind_of_summary(run):
    def load_events(part):
        return EventAccumulator(str(run.folder / "tensorboard" / part)).Reload()

    tags = load_events("").Tags()
    assert tags["graph"]
    assert {"network_input/training", "held_out/roc", "held_out/confusion_patient"} <= set(tags["tensors"])
    assert "penalty_search/inner_loss" in load_events("fold-1").Tags()["tensors"]
    assert load_events("held-out").PluginTagToContent("hparams")


def test_a_finished_run_is_neither_repeated_nor_overwritten(run, train):
    before, output_options = (
        get_mtimes(run.folder, run.model.parent),
        {"out": run.folder, "export": run.model.parent},
    )
    assert train(folds=3, **output_options).model == run.model
    assert train(pipeline=run.folder / "pipeline.toml", **output_options).model == run.model
    with pytest.raises(InputError, match="never overwritten"):
        train(folds=3, seed=1, **output_options)
    assert get_mtimes(run.folder, run.model.parent) == before


def test_a_user_directory_is_not_used_as_a_run_directory(train, phantoms):
    with pytest.raises(InputError, match="is not a run"):
        train(out=phantoms)


FINE_TUNE_SETTINGS = {
    "training.fine_tune": "last-block",
    "training.epochs": 1,
    "training.validation_share": 0.3,
}
SETTINGS_BY_KIND = {
    "local": {},
    "local, fine-tuned": FINE_TUNE_SETTINGS,
    "logistic": POOLED_SETTINGS | {"augment.copies": 2},
    "svm": POOLED_SETTINGS | {"classifier.kind": "svm", "view.region": "crop"},
    "network": POOLED_SETTINGS | FINE_TUNE_SETTINGS | {"classifier.kind": "network"},
}


def test_the_leak_test_covers_every_kind():
    assert set(ESTIMATORS) <= set(SETTINGS_BY_KIND)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(overrides, id=name, marks=[pytest.mark.slow] * ("," in name))
        for name, overrides in SETTINGS_BY_KIND.items()
    ],
)
def test_test_patients_do_not_affect_the_model(split_run, train, phantoms, tmp_path, settings):
    rows = read_csv(phantoms / "split.csv")
    swap = {"normal": "abnormal", "abnormal": "normal"}
    altered = [row | {"label": swap[row["label"]]} if row["split"] == "test" else row for row in rows[:-2]]
    first = train(labels=phantoms / "split.csv", settings=settings, graph=False) if settings else split_run
    second = train(labels=write_rows(tmp_path / "altered.csv", altered), settings=settings, graph=False)
    assert len(read_scores(second.folder)) == 6
    assert read_scores(second.folder).items() <= read_scores(first.folder).items()
    cards = [json.loads((run.model / "model_card.json").read_text()) for run in (first, second)]
    assert cards[0]["thresholds_by_level"] == cards[1]["thresholds_by_level"]


def test_a_failed_figure_does_not_discard_the_final_fit(split_run, train, phantoms, tmp_path, monkeypatch):
    options = {"labels": phantoms / "split.csv", "out": tmp_path / "run", "graph": False}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MilEstimator, "draw_figures", lambda *_: 1 / 0)
        train(**options, figures=True)
    monkeypatch.setattr(MilEstimator, "fit", lambda *_: pytest.fail("it was fitted again"))
    assert read_scores(train(**options).folder) == read_scores(split_run.folder)


def test_a_changed_file_is_not_served_from_the_cache(run, train, phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "images/phantom001_L.dcm").write_bytes((phantoms / "images/phantom001_L.dcm").read_bytes()[:-999])
    rows = read_csv(data / "labels.csv")
    write_rows(
        data / "labels.csv",
        [row | {"label": ["=x", "y", "z"][n % 3 if n != 2 else 0]} for n, row in enumerate(rows)],
    )
    with pytest.raises(InputError, match=r"7% of class '=x' cannot be read.*phantom001_L"):
        train(data)


def test_three_classes_and_an_unreadable_file(train, phantoms, tmp_path):
    rows = read_csv(phantoms / "labels.csv")
    rows = [row | {"label": "=x" if n < 10 else "y" if n < 20 else "z"} for n, row in enumerate(rows)]
    rows.append({"image": "split.csv", "patient_id": "another", "label": "z"})
    run = train(labels=write_rows(tmp_path / "three.csv", rows), folds=2, figures=True)
    assert list(run.metrics["patient"]["per_class"]) == ["=x", "y", "z"]
    cohort = read_csv(run.folder / "cohort.csv")
    assert (cohort[0]["label"], cohort[-1]["status"]) == ("'=x", "unreadable")
    [prediction] = mammo_tf.predict(phantoms / rows[0]["image"], model=run.model)
    assert prediction.prediction == max(prediction.probabilities, key=prediction.probabilities.get)


@pytest.mark.parametrize("depth", ["all", "last-block"])
def test_fine_tuning_changes_the_layers_that_it_should(train, phantoms, monkeypatch, depth):
    changed, losses, fine_tune = {}, [], pooled.fine_tune

    def record_changes(task, *arguments):
        before = task.build_model().get_weights()
        model = fine_tune(task, *arguments[:-1], lambda _, curves: losses.append(curves["epoch/loss"]))
        backbone = zip(model.weights[:-2], before, strict=False)
        changed.update({new.path: (new.numpy() != old).any() for new, old in backbone})
        raise InterruptedError

    monkeypatch.setattr(pooled, "fine_tune", record_changes)
    settings = {"training.fine_tune": depth, "training.epochs": 3, "training.validation_share": 0.3}
    with pytest.raises(InterruptedError):
        train(
            labels=phantoms / "split.csv",
            settings=settings | POOLED_SETTINGS | {"network.blocks": [2], "training.learning_rate": 1e-3},
        )
    assert losses[-1] < losses[0]
    assert all(
        is_changed == (depth == "all" or "layer2" in path)
        for path, is_changed in changed.items()
        if "kernel" in path
    )


def test_the_svm_rejects_whole_images_before_it_reads_any(train):
    with pytest.raises(InputError, match="cannot take a whole image"):
        train(settings=POOLED_SETTINGS | {"classifier.kind": "svm"})
