"""Requirements for the export of every built-in pipeline. New pipelines are included automatically."""

import json
from pathlib import Path

import pytest
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import mammo_tf
from mammo_tf.config.pipeline_files import read_builtin_pipelines
from mammo_tf.framework import tf
from mammo_tf.serving.server import ModelServer
from support import REAL_DATA, ROOT, read_csv, run_python, run_script, write_rows

DENSENET_OVERRIDES = {"training.epochs": 2, "training.batch_size": 8, "augment.copies": 2}
DENSENET_OVERRIDES |= {"training.optimizer": "adam", "training.learning_rate": 1e-3}
PIPELINE_OVERRIDES = {
    "whole-image": {"classifier.calcifications": True},
    "whole-image-paper": DENSENET_OVERRIDES | {"network.blocks": [1]},
    "calcification": {"view.size": [64, 64]},
    "calcification-paper": {"view.size": [64, 64], "training.epochs": 1, "network.weights": "random"},
}
SLOW_OVERRIDES = {
    "whole-image-paper": DENSENET_OVERRIDES,
    "calcification-paper": PIPELINE_OVERRIDES["calcification-paper"] | {"view.size": [96, 96]},
}
CASES = [
    pytest.param({"pipeline": name, "settings": PIPELINE_OVERRIDES.get(name, {})}, id=name)
    for name in sorted(read_builtin_pipelines())
] + [
    pytest.param(
        {"pipeline": name, "settings": settings, "figures": True}, id=f"{name}-large", marks=pytest.mark.slow
    )
    for name, settings in SLOW_OVERRIDES.items()
]


@pytest.fixture(scope="module", params=CASES)
def trained_run(request, train, clusters, png, tmp_path_factory):
    """A run whose test split also has `png` and, if the real data is present, a full-size DICOM file."""
    extra_paths = [path for path in (png, REAL_DATA / "samples/dicom/MG1_J2KI") if path.exists()]
    rows = read_csv(clusters / "split.csv")
    rows += [
        {"image": path, "patient_id": path.name, "label": "normal", "split": "test"} for path in extra_paths
    ]
    sheet = write_rows(tmp_path_factory.mktemp("sheet") / "labels.csv", rows)
    return train(clusters, labels=sheet, **request.param)


def test_the_export_runs_without_mammo_tf_on_core_ops(trained_run):
    result = run_python(Path(__file__).with_name("stock_loader.py"), trained_run.model, check=True)
    report = json.loads(result.stdout)
    assert report["sums"] == pytest.approx({"serving_default": 1, "raw": 1})
    assert {"DecodePng", "Conv2D"} <= set(report["ops"])
    assert not [op for op in report["ops"] if "PyFunc" in op or op.startswith(("Xla", "_"))]
    assert (report["not_core"], report["xla"], report["imported_mammo_tf"]) == ([], [], False)


def test_no_convolution_kernel_is_stored_both_as_a_constant_and_as_a_variable(trained_run):
    [meta_graph] = SavedModel.FromString((trained_run.model / "saved_model.pb").read_bytes()).meta_graphs
    nodes = [node for function in meta_graph.graph_def.library.function for node in function.node_def]
    constants = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
    constant_kernels = {tensor.tensor_content for tensor in constants if len(tensor.tensor_shape.dim) == 4}
    checkpoint = tf.train.load_checkpoint(str(trained_run.model / "variables/variables"))
    shapes = checkpoint.get_variable_to_shape_map()
    kernel_names = [name for name, shape in shapes.items() if len(shape) == 4]
    assert constant_kernels
    assert not [name for name in kernel_names if checkpoint.get_tensor(name).tobytes() in constant_kernels]


def test_evaluation_predict_the_server_and_a_bare_client_agree(trained_run, clusters, png):
    rows = {clusters / row["image"]: row for row in read_csv(trained_run.folder / "predictions.csv")}
    evaluated = [float(row["p_abnormal"]) for row in rows.values()]
    assert max(evaluated) - min(evaluated) > 1e-3
    server = ModelServer(trained_run.model, port=0, name="other")
    try:
        for source in ({"model": trained_run.model}, {"server": server.address}):
            predictor = mammo_tf.Predictor(**source)
            predictions = [
                *predictor.predict([*rows][:8], pixel_spacing_mm=0.2),
                *predictor.predict([*rows][8:]),
            ]
            assert [prediction.probabilities["abnormal"] for prediction in predictions] == pytest.approx(
                evaluated, abs=1e-4
            )
            assert [prediction.prediction for prediction in predictions] == [
                row["prediction"] for row in rows.values()
            ]
        client = [ROOT / "serving/client.py", server.address, "other"]
        png_output = run_script(*client, png)
        example = trained_run.model / "assets.extra/phantom.png"
        [expected] = predictor.predict(example.with_suffix(".dcm"))
        example_output = run_script(*client, example, "0.2")
    finally:
        server.stop()
    assert float(png_output.split()[-1]) == pytest.approx(float(rows[png]["p_abnormal"]), abs=1e-4)
    assert float(example_output.split()[-1]) == pytest.approx(expected.probabilities["abnormal"], abs=1e-4)
