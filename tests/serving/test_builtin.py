import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mammo_tf
from mammo_tf import InputError
from mammo_tf.cli import main
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.serving.server import ModelServer
from support import (
    REAL_DATA,
    find_phantom_mass,
    needs_real_data,
    read_csv,
    run_python,
    write_image,
    write_rows,
)


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "builtin"
    assert main(["builtin", "--export", str(directory)]) == main(["builtin", "--export", str(directory)]) == 0
    assert [path.name for path in directory.glob("[0-9]*")] == ["1"]
    return directory


@pytest.mark.parametrize("side", "LR")
def test_the_builtin_model_marks_a_mass_and_a_cluster_on_either_side(builtin, tmp_path, side):
    options = {"seed": 3, "rows": 900, "height_mm": 200, "laterality": side}
    phantoms = {
        "normal": make_phantom(**options),
        "mass": make_phantom(mass=True, **options),
        "cluster": make_phantom(cluster=True, **options),
    }
    files = [write_image(tmp_path / name, phantom.pixels) for name, phantom in phantoms.items()]
    normal, mass, cluster = builtin.predict(files, pixel_spacing_mm=200 / 900)
    assert list(normal.probabilities) == ["normal", "suspicious"]
    assert normal.probabilities["suspicious"] < min(a.probabilities["suspicious"] for a in (mass, cluster))
    centres = np.mean(find_phantom_mass(**options), 1)[::-1], phantoms["cluster"].cluster
    for prediction, kind, centre in zip((mass, cluster), ("mass", "calcification"), centres, strict=True):
        assert prediction.findings[0].kind == kind
        assert prediction.findings[0].score == pytest.approx(prediction.probabilities["suspicious"], abs=1e-5)
        assert prediction.findings[0].shown == (prediction.prediction == "suspicious")
        assert np.reshape(prediction.findings[0].box, (2, 2)).mean(0) == pytest.approx(centre, abs=25)
        assert [f.score for f in prediction.findings] == sorted(
            (f.score for f in prediction.findings), reverse=True
        )


def test_the_builtin_export_uses_core_ops_and_reports_over_grpc_that_it_is_not_calibrated(
    export_directory, builtin, png, tmp_path, capsys
):
    report = json.loads(
        run_python(Path(__file__).with_name("stock_loader.py"), export_directory / "1", check=True).stdout
    )
    assert (report["not_core"], report["xla"], report["imported_mammo_tf"]) == ([], [], False)
    server = ModelServer(export_directory, port=0)
    try:
        assert (
            main(["predict", str(png), "--server", server.address, "--findings", str(tmp_path / "f.csv")])
            == 0
        )
    finally:
        server.stop()
    captured, [prediction] = capsys.readouterr(), builtin.predict(png)
    assert "not calibrated for your site" in captured.err
    assert float(next(csv.DictReader(captured.out.splitlines()))["p_suspicious"]) == pytest.approx(
        prediction.probabilities["suspicious"], abs=1e-5
    )
    rows = read_csv(tmp_path / "f.csv")
    assert list(rows[0]) == ["image", "rank", "kind", "x0", "y0", "x1", "y1", "score", "shown"]
    assert [(r["kind"], int(r["x0"]), r["shown"] == "true") for r in rows] == [
        (f.kind, f.box[0], f.shown) for f in prediction.findings
    ]


def test_an_image_that_is_too_coarse_for_calcifications_is_named_also_by_patient(builtin, phantoms):
    files = sorted((phantoms / "images").iterdir())[:2]
    [exam] = builtin.predict_by("patient", files)
    assert exam.warning.count("too coarse") == 1


def test_user_files_are_not_overwritten(builtin, export_directory, png, tmp_path):
    (user_file := tmp_path / "labels.csv").write_text("image,label\n")
    with pytest.raises(InputError, match="was not written by mammo-tf"):
        builtin.predict(png, findings=user_file)
    for _ in range(2):
        list(builtin.predict(png, findings=tmp_path / "findings.csv"))
    assert read_csv(tmp_path / "findings.csv")[0]["rank"] == "1"
    other_export = shutil.copytree(export_directory, tmp_path / "other")
    (other_export / "1/model_card.json").write_text("{}")
    assert main(["builtin", "--export", str(other_export)]) == 2


@needs_real_data
def test_evaluate_does_not_count_the_patients_that_it_was_pretrained_on(tmp_path):
    rows, source = read_csv(REAL_DATA / "cbis-mass-800/labels.csv"), REAL_DATA / "cbis-mass-800"
    kinds = {(row["split"], row["label"]): row for row in rows}
    for index, row in enumerate(kinds.values()):
        shutil.copy(source / row["image"], tmp_path / f"{index}.jpg")
    sheet = [
        {"image": f"{n}.jpg", "patient_id": f"{split}{n}", "label": label}
        for n, (split, label) in enumerate(kinds)
    ]
    write_rows(tmp_path / "labels.csv", sheet)
    result = mammo_tf.evaluate_model(tmp_path, model="builtin", out=tmp_path / "out")
    assert [row["patient_id"][:-1] for row in read_csv(result.folder / "predictions.csv")] == ["test"] * 2
    assert not [text for text in result.record["cautions"] if "nothing checked" in text]
