import itertools
import os
import shutil

import pytest

from exams import make_phantom_exam, save_images
from mammo_tf.cli import main
from mammo_tf.inference import predictor
from mammo_tf.inference.scorer import Scorer


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("MAMMO_TF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(predictor, "_MIN_RESUMABLE_TASKS", 4)
    return save_images(tmp_path / "exam", make_phantom_exam("resumed", ["LCC"]))


@pytest.fixture
def scored_files(monkeypatch):
    """The files that are passed to the model."""
    paths, original = [], Scorer.predict_tasks
    monkeypatch.setattr(
        Scorer,
        "predict_tasks",
        lambda self, tasks: paths.extend(t.file for t in tasks) or original(self, tasks),
    )
    return paths


def interrupt_predict(model, files, **options):
    predictions = model.predict(files, **options)
    list(itertools.islice(predictions, 3))
    predictions.close()


def test_an_interrupted_call_resumes_with_the_same_predictions_and_leaves_no_cache_entry(
    builtin, files, scored_files, tmp_path
):
    expected = list(builtin.predict(files))
    interrupt_predict(builtin, files)
    assert (tmp_path / "cache/answers").stat().st_mode & 0o777 == 0o700
    scored_files.clear()
    resumed = list(builtin.predict(files))
    assert (resumed, scored_files) == (expected, files[3:])
    assert all((a.heatmap == b.heatmap).all() for a, b in zip(resumed, expected, strict=True))
    assert not list((tmp_path / "cache/answers").iterdir())


def test_a_replaced_file_is_scored_again_even_with_its_old_mtime(builtin, files, scored_files):
    interrupt_predict(builtin, files)
    before = files[0].stat()
    shutil.copyfile(files[1], files[0])
    os.utime(files[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    scored_files.clear()
    original = list(builtin.predict(files))
    assert (scored_files, original[0].probabilities) == ([files[0], files[3]], original[1].probabilities)


def test_other_options_and_other_models_do_not_resume(builtin, files, scored_files, run):
    interrupt_predict(builtin, files)
    scored_files.clear()
    list(builtin.predict(files, pixel_spacing_mm=0.2))
    list(predictor.Predictor(model=run.model).predict(files))
    assert scored_files == files * 2


def test_a_cached_prediction_that_is_truncated_or_lacks_its_overlay_is_recomputed(
    builtin, files, scored_files, tmp_path
):
    interrupt_predict(builtin, files, pictures=tmp_path / "pictures")
    (tmp_path / "pictures" / f"{files[0].stem}.png").unlink()
    scored_files.clear()
    interrupt_predict(builtin, files, pictures=tmp_path / "pictures")
    assert scored_files == [files[0], files[3]]
    for entry_path in (tmp_path / "cache/answers").iterdir():
        os.truncate(entry_path, 50)
    scored_files.clear()
    interrupt_predict(builtin, files, pictures=tmp_path / "pictures")
    assert scored_files == files
    assert main(["cache", "--clear"]) == 0
    assert not list((tmp_path / "cache/answers").iterdir())
