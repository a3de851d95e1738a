"""The scripts that write shipped files, with their training replaced by stubs."""

import contextlib
import importlib
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from mammo_tf.reading.perceptual_hash import HASH_LENGTH
from support import ROOT

WEIGHTS = {"kernel": np.ones(2, np.float32)}


def interrupt_script(*_):
    raise KeyboardInterrupt


@pytest.fixture
def lesion_script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = importlib.import_module("train_lesion_network")
    stubs = {
        "SHIPPED_FILES": [tmp_path / name for name in ("patients", "weights", "calibration")],
        "reuse_freed_memory": lambda: None,
        "find_weights": lambda *_: None,
        "read_images": lambda _: [SimpleNamespace(patient="P_00001", hashes=[bytes(HASH_LENGTH)])],
        "read_clusters": lambda _: [],
        "train_network": lambda *_: WEIGHTS,
        "fit_calibration": lambda _: {"names": list(load_file(script.lesion_network.WEIGHTS_FILE))},
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(script, name, stub)
    monkeypatch.setattr(script.lesion_network, "compute_checksum", lambda _: "checksum")
    return script


@pytest.mark.parametrize("stage", ["train_network", "fit_calibration"])
def test_interrupted_pretraining_writes_no_shipped_file(lesion_script, stage, tmp_path, monkeypatch):
    monkeypatch.setattr(lesion_script, stage, interrupt_script)
    package_files = list((ROOT / "mammo_tf").rglob("*.safetensors"))
    modification_times = [path.stat().st_mtime_ns for path in package_files]
    with pytest.raises(KeyboardInterrupt):
        lesion_script.main(None, None, 1)
    assert list(tmp_path.iterdir()) == []
    assert [path.stat().st_mtime_ns for path in package_files] == modification_times


def test_pretraining_calibrates_the_new_weights_and_writes_all_shipped_files(lesion_script, tmp_path):
    lesion_script.main(None, None, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calibration", "patients", "weights"]
    assert (tmp_path / "calibration").read_text().split() == ["names", "=", "[", '"kernel",', "]"]
    assert list(load_file(tmp_path / "weights")) == ["kernel"]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_content_check_weights_are_written_only_after_training(is_interrupted, tmp_path, monkeypatch):
    def fit_one_epoch(*_, callbacks=(), **__):
        for callback in callbacks:
            callback.on_epoch_end(0, {})
        if is_interrupted:
            interrupt_script()

    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = importlib.import_module("train_content_check")
    model, executor = SimpleNamespace(compile=lambda *_: None, fit=fit_one_epoch), SimpleNamespace(map=map)
    monkeypatch.setattr(script, "build_model", lambda: model)
    monkeypatch.setattr(script, "fold_weights", lambda _: WEIGHTS)
    monkeypatch.setattr(script.loky, "get_reusable_executor", lambda *_, **__: executor)
    monkeypatch.setattr("sys.argv", ["script", "sources.zip", f"--output={tmp_path / 'weights'}"])
    with contextlib.suppress(KeyboardInterrupt):
        script.main()
    assert [path.name for path in tmp_path.iterdir()] == ([] if is_interrupted else ["weights"])
