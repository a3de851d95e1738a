"""What a released commit stored still works. Its code is extracted from the git history and run."""

import json
import os
import shutil
import subprocess
import tomllib

import numpy as np
import pytest
from safetensors.numpy import load_file

import mammo_tf
from mammo_tf.classifiers.registry import create_estimator
from mammo_tf.data.preprocessing import preprocess
from mammo_tf.framework import tf
from mammo_tf.phantoms.dataset import write_dataset
from mammo_tf.serving.server import ModelServer
from mammo_tf.workflows.configuration import load_settings
from support import ROOT, read_scores, run_python

pytestmark = pytest.mark.git_history

# Settings under the names that the released commits know.
FIRST_COMMIT, SECOND_COMMIT = "bb4aaaa", "a0a7b6d"
COMMON_SETTINGS = {"view.size": [96, 64], "evaluation.resamples": 100}
NETWORK_SETTINGS = {FIRST_COMMIT: {"network.blocks": [1]}, SECOND_COMMIT: {}}
TRAINING_SETTINGS = {
    FIRST_COMMIT: {"classifier.passes": 1, "classifier.calcifications": False, "training.epochs": 3},
    SECOND_COMMIT: {"classifier.passes": 1},
}
POOLED_KIND_SETTINGS = {
    "logistic": {},
    "svm": {"view.region": "crop"},
    "network": {"training.fine_tune": "last-block", "training.epochs": 1, "training.validation_share": 0.3},
}
# The commit's CLI without its verification of the export, which takes 20 s and which these tests repeat.
TRAIN_SCRIPT = """
import gc, sys
gc.set_threshold(50_000)
from mammo_tf.cli import main
from mammo_tf.{package} import blessing
blessing._reproduce = lambda *_: None
sys.exit(main(sys.argv[1:]))
"""


def train_with_commit(commit, phantoms, settings, directory):
    """Extract `commit` to `directory`, and write `run` and `export` there with its `train` command."""
    archive = subprocess.run(
        ["git", "archive", commit, "mammo_tf", "pipelines"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this clone lacks commit {commit}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    shutil.move(directory / "pipelines", directory / "mammo_tf_pipelines")
    options = [f"--set={key}={value}" for key, value in (COMMON_SETTINGS | settings).items()]
    options += [f"--labels={phantoms / 'split.csv'}", "--out=run", "--export=export", "--force"]
    environment = os.environ | {"PYTHONPATH": str(directory)}
    script = TRAIN_SCRIPT.format(package={FIRST_COMMIT: "pipeline", SECOND_COMMIT: "runs"}[commit])
    result = run_python("-c", script, "train", phantoms, *options, cwd=directory, env=environment)
    assert result.returncode == 0, result.stderr
    return directory


@pytest.fixture(scope="module", params=[FIRST_COMMIT, SECOND_COMMIT])
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def get_stored(phantoms, build_once):
    """A function that returns the directory with a commit's `run` and `export` of the default pipeline."""

    def get_stored(commit):
        settings = NETWORK_SETTINGS[commit] | TRAINING_SETTINGS[commit]
        return build_once(commit, lambda directory: train_with_commit(commit, phantoms, settings, directory))

    return get_stored


@pytest.fixture
def stored(get_stored, commit):
    return get_stored(commit)


def assert_classifier_reproduces_scores(run_directory, phantoms):
    assert json.loads((run_directory / "classifier/classifier.json").read_text())["format"] == 1
    estimator = create_estimator(load_settings(str(run_directory / "pipeline.toml"), {}))
    classifier = estimator.load(run_directory / "classifier")

    @tf.function(autograph=False, input_signature=[tf.TensorSpec([None, None], tf.uint16), tf.TensorSpec([])])
    def score_image(pixels, spacing_mm):
        model_input = preprocess(estimator.traits.preprocessing, pixels, spacing_mm)
        return classifier(tf.nest.map_structure(lambda part: part[None], model_input))["probabilities"][0, 1]

    expected = read_scores(run_directory)
    mammograms = [mammo_tf.read_mammogram(phantoms / image) for image in expected]
    scores = [float(score_image(mammogram.pixels, mammogram.spacing_mm)) for mammogram in mammograms]
    assert np.ptp(scores) > 1e-3
    assert scores == pytest.approx([*expected.values()], abs=1e-4)


def test_its_saved_classifier_gives_the_scores_of_its_run(get_stored, phantoms):
    """The first commit saved no classifier."""
    assert_classifier_reproduces_scores(get_stored(SECOND_COMMIT) / "run", phantoms)


@pytest.mark.slow
@pytest.mark.parametrize("kind", POOLED_KIND_SETTINGS)
def test_its_saved_classifiers_of_the_other_kinds_give_the_scores_of_their_runs(phantoms, tmp_path, kind):
    settings = {"classifier.kind": kind, "network.orientations": 1} | POOLED_KIND_SETTINGS[kind]
    train_with_commit(SECOND_COMMIT, phantoms, settings, tmp_path)
    assert_classifier_reproduces_scores(tmp_path / "run", phantoms)


def test_its_export_works_with_predict_and_serve(stored, phantoms):
    expected, server = read_scores(stored / "run"), ModelServer(stored / "export", port=0)
    try:
        for source in ({"model": stored / "export"}, {"server": server.address}):
            predictions = mammo_tf.predict([phantoms / image for image in expected], **source)
            assert [a.probabilities["abnormal"] for a in predictions] == pytest.approx(
                [*expected.values()], abs=1e-4
            )
        assert len(mammo_tf.Predictor(server=server.address).predict_by("patient", phantoms / "images")) == 20
    finally:
        server.stop()


def test_evaluate_excludes_the_training_patients_of_its_run(stored, phantoms, tmp_path):
    result = mammo_tf.evaluate_model(
        phantoms, model=stored / "export", run=stored / "run", out=tmp_path / "out"
    )
    assert read_scores(result.folder) == pytest.approx(read_scores(stored / "run"), abs=1e-4)


def test_its_pipeline_file_repeats_its_run(stored, commit, train, phantoms):
    pipeline_path = stored / "run/pipeline.toml"
    repeated_run = train(labels=phantoms / "split.csv", pipeline=pipeline_path, graph=False)
    old, new = (
        tomllib.loads(path.read_text()) for path in (pipeline_path, repeated_run.folder / "pipeline.toml")
    )
    assert old["format"] == {FIRST_COMMIT: 1, SECOND_COMMIT: 2}[commit]
    assert (new["view"], new["network"]["blocks"]) == (old["view"], old["network"]["blocks"])
    scores, expected = read_scores(repeated_run.folder), read_scores(stored / "run")
    assert scores.keys() == expected.keys()
    if commit == FIRST_COMMIT:
        assert scores == pytest.approx(expected, abs=1e-4)


def test_a_run_starts_from_its_weights(stored, commit, train, tmp_path, monkeypatch):
    write_dataset(tmp_path, range(14, 28), rows=256)
    monkeypatch.setattr("mammo_tf.classifiers.mil.head_training._LEARNING_RATE", 1e-9)
    run = train(
        tmp_path,
        start_from=stored / "run",
        graph=False,
        settings={"evaluation.test_share": 0.25} | NETWORK_SETTINGS[commit],
    )
    before, after = (
        load_file(directory / "network.safetensors") for directory in (stored / "run", run.folder)
    )
    np.testing.assert_allclose(after["heads/0002"], before["heads/0002"], atol=1e-5)
    assert run.record["left_out"] == {"the model was trained or calibrated on this patient": 4}


def test_its_export_is_calibrated_and_its_run_compared(stored, commit, run, tmp_path):
    write_dataset(tmp_path / "site", range(50, 60), rows=256)
    options = {"model": stored / "export", "run": stored / "run", "export": tmp_path / "export"}
    result = mammo_tf.calibrate_model(tmp_path / "site", **options, specificity=0.8, out=tmp_path / "run")
    assert (result.model, result.metrics["patients"]) == (tmp_path / "export/1", 10)
    comparison = mammo_tf.compare_runs(stored / "run", run.folder)
    assert (comparison["images"], "breast" in comparison) == (8, commit != FIRST_COMMIT)
    expected = {FIRST_COMMIT: {"first": "densenet121", "second": "lesion-network"}, SECOND_COMMIT: None}
    assert comparison["differences"].get("network.backbone") == expected[commit]
