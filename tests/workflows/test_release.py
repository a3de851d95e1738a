import json
import shutil

import numpy as np
import pytest

from mammo_tf import MammoError
from mammo_tf.phantoms.dataset import write_dataset
from mammo_tf.serving import versions
from support import read_csv, write_rows


@pytest.fixture(scope="module")
def candidate(train, tmp_path_factory):
    """A function that resumes a run, and that run's directory. Its 16 test patients are new to `run`."""
    directory = tmp_path_factory.mktemp("newer")
    write_dataset(directory / "data", range(20, 46), rows=256)
    rows = read_csv(directory / "data/labels.csv")
    split_rows = [row | {"split": "train" if n < 20 else "test"} for n, row in enumerate(rows)]
    write_rows(directory / "data/labels.csv", split_rows)
    train(directory / "data", out=directory / "run", graph=False)

    def resume_run(run_directory, **options):
        if not run_directory.exists():
            shutil.copytree(directory / "run", run_directory)
        return train(directory / "data", out=run_directory, **options)

    return resume_run, directory / "run"


@pytest.fixture
def export(run, tmp_path):
    return shutil.copytree(run.model, tmp_path / "export/1").parent


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_clearly_worse_model_is_held_back_unless_forced_and_a_rollback_lasts(candidate, export, tmp_path):
    resume_run, original = candidate
    run_directory = shutil.copytree(original, tmp_path / "run")
    with np.load(run_directory / "regions.npz") as stored:
        regions = dict(stored)
    np.savez(run_directory / "regions.npz", **regions | {"probabilities": 1 - regions["probabilities"]})
    worse_run = resume_run(run_directory, export=export)
    assert (worse_run.held_back, [*versions.list_versions(export)]) == (True, [1])
    assert "On 16 patients that neither was trained on" in worse_run.release_note
    np.savez(run_directory / "regions.npz", **regions)
    assert resume_run(run_directory, export=export).model == export / "2"
    (export / "2/saved_model.pb").touch()  # `candidate` writes no graph
    versions.roll_back(export)
    assert "was rolled back" in resume_run(run_directory, export=export).release_note
    assert resume_run(run_directory, export=export, force=True).model == export / "3"


@pytest.mark.parametrize(
    "changes",
    [
        {"image": {"confusion": [[0, 24], [0, 8]]}},  # as released commits stored it, without the flag
        {"image": {"confusion": [[12, 12], [4, 4]]}, "constant_prediction": True},
    ],
)
def test_model_with_constant_prediction_is_held_back_unless_forced(candidate, tmp_path, changes):
    resume_run, original = candidate
    run_directory, export = shutil.copytree(original, tmp_path / "run"), tmp_path / "export"
    metrics_path = run_directory / "metrics.json"
    metrics = json.loads(metrics_path.read_text())
    del metrics["constant_prediction"]
    metrics_path.write_text(json.dumps(metrics | changes))
    result = resume_run(run_directory, export=export)
    assert (result.held_back, export.exists()) == (True, False)
    assert "gives every test image the same class" in result.release_note
    assert resume_run(run_directory, export=export, force=True).model == export / "1"


def test_other_classes_are_held_back_and_an_unknown_run_is_not_compared(candidate, export, tmp_path):
    resume_run, _ = candidate
    update_json(export / "1/model_card.json", classes=["abnormal", "normal"])
    assert resume_run(tmp_path / "run", export=export).held_back
    update_json(
        export / "1/model_card.json", classes=["normal", "abnormal"], threshold_is_for_sensitivity=0.9
    )
    assert "sensitivity of 0.9" in resume_run(tmp_path / "run", export=export).release_note
    update_json(export / "1/model_card.json", threshold_is_for_sensitivity=None, created="elsewhere")
    released = resume_run(tmp_path / "run", export=export)
    assert (released.model.name, released.release_note[:27]) == ("2", "Not compared with version 1")


def test_a_damaged_version_is_replaced_only_by_force(candidate, export, tmp_path):
    resume_run, _ = candidate
    (export / "1/model_card.json").write_text("{")
    assert resume_run(tmp_path / "run", export=export).held_back
    assert resume_run(tmp_path / "run", export=export, force=True).model.name == "2"


def test_an_export_that_disagrees_with_evaluation_is_never_published(candidate, run, tmp_path):
    resume_run, original = candidate
    run_directory = shutil.copytree(original, tmp_path / "run")
    # Without the model card, by which the cache maps an export to its run.
    ignore_card = shutil.ignore_patterns(versions.CARD_FILE)
    shutil.copytree(run.model, run_directory / "model", ignore=ignore_card, dirs_exist_ok=True)
    with pytest.raises(MammoError, match="as in evaluation"):
        resume_run(run_directory, export=tmp_path / "export", force=True, checked=True)
    assert not (tmp_path / "export").exists()
