"""The examples in docs/architecture.md, run as code from outside the package."""

import dataclasses
import re
import sys
import types

import numpy as np
import pytest
from scipy.ndimage import center_of_mass

import mammo_tf
from mammo_tf.classifiers.registry import ESTIMATORS, create_estimator
from mammo_tf.models.backbones import BACKBONES
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.workflows.configuration import load_settings
from support import ROOT, read_csv, write_image, write_rows


@pytest.fixture
def examples(tmp_path, monkeypatch):
    classifier, backbone = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name, code in {"centroids": classifier, "tiny": backbone}.items():
        (tmp_path / f"{name}.py").write_text(code)
    yield types.SimpleNamespace(**{name: __import__(name) for name in ("centroids", "tiny")})
    del ESTIMATORS["centroids"], BACKBONES["tiny"], sys.modules["centroids"], sys.modules["tiny"]


@pytest.fixture
def tiny_settings(examples, tmp_path):
    """Settings for the documented backbone, whose last channel is high where the image is brightest."""
    kernel, bias = np.random.default_rng(0).normal(size=(1, 1, 1, 8)), np.zeros(8)
    kernel[..., -1], bias[-1] = 4, -8
    np.savez(tmp_path / "tiny.npz", kernel, bias)
    return {"network.backbone": "tiny", "network.weights": str(tmp_path / "tiny.npz")}


def test_a_backbone_with_another_stride_and_input_size_marks_masses_where_they_are(tiny_settings, tmp_path):
    rows, mass_centres = [], {}
    for n in range(24):
        options = {"rows": 300, "laterality": "LR"[n // 2 % 2]}
        plain, pixels = (make_phantom(n, mass=mass, **options).pixels for mass in (False, n % 2 == 1))
        mass = np.maximum(pixels.astype(float) - plain, 0)
        write_image(tmp_path / "data" / str(n), np.uint16(plain / 2 + 2000 * mass / max(mass.max(), 1)))
        if n % 2 and n > 12:
            mass_centres[tmp_path / "data" / str(n)] = center_of_mass(mass**2)
        label, split = ("normal", "abnormal")[n % 2], "train" if n < 12 else "test"
        rows.append({"image": n, "patient_id": n, "label": label, "split": split})
    write_rows(tmp_path / "data/labels.csv", rows)
    settings = tiny_settings | {"classifier.passes": 1, "evaluation.resamples": 100}
    run = mammo_tf.train_model(
        tmp_path / "data", settings=settings, out=tmp_path / "run", export=tmp_path / "export"
    )
    with np.load(run.folder / "regions.npz") as regions:
        assert regions["heatmap"].shape[1:] == (384 // 32, 256 // 32)
    predictions = mammo_tf.predict(list(mass_centres), model=run.model)
    for centre, prediction in zip(mass_centres.values(), predictions, strict=True):
        (x0, y0, x1, y1), patch_height = (
            prediction.findings[0].box,
            (prediction.box[3] - prediction.box[1]) / 12,
        )
        assert ((y0 + y1) / 2, (x0 + x1) / 2) == pytest.approx(centre, abs=patch_height)


def test_a_new_classifier_on_a_new_backbone_goes_through_train_and_export(
    examples, tiny_settings, train, phantoms
):
    settings = tiny_settings | {"classifier.kind": "centroids", "classifier.temperature": 0.5}
    run = train(labels=phantoms / "split.csv", settings=settings, checked=True)
    rows = read_csv(run.folder / "predictions.csv")
    served = mammo_tf.predict([phantoms / row["image"] for row in rows], model=run.model)
    evaluated = [float(row["p_abnormal"]) for row in rows]
    assert [prediction.probabilities["abnormal"] for prediction in served] == pytest.approx(
        evaluated, abs=1e-4
    )
    assert np.ptp(evaluated) > 0.01
    stored = create_estimator(load_settings(str(run.folder / "pipeline.toml"), {})).load(
        run.folder / "classifier"
    )
    assert (type(stored), stored.temperature) == (examples.centroids.CentroidClassifier, 0.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stored.temperature = 1
    with pytest.raises(ValueError, match="read-only"):
        stored.centroids[0] = 0
