import json

import pytest

from mammo_tf import InputError
from mammo_tf.reporting.result_summary import describe_constant_prediction
from mammo_tf.runs.run_directory import RunDirectory


@pytest.mark.parametrize(("confusion", "is_constant"), [([[0, 4], [0, 9]], True), ([[1, 3], [0, 9]], False)])
def test_a_constant_prediction_is_derived_for_metrics_that_do_not_store_it(tmp_path, confusion, is_constant):
    (tmp_path / "metrics.json").write_text(json.dumps({"classes": "ab", "image": {"confusion": confusion}}))
    metrics = RunDirectory(tmp_path, "").read_json("metrics.json")
    assert ("the same class, b" in describe_constant_prediction(metrics)) == is_constant


@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_damaged_record_is_an_input_error(tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        RunDirectory(tmp_path, "").read_finished_record()
