import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import imagecodecs
import numpy as np
import pytest

import mammo_tf
from exams import wait_until
from mammo_tf.classifiers.registry import ESTIMATORS
from mammo_tf.cli import main
from mammo_tf.data import cache
from mammo_tf.serving import versions
from mammo_tf.training import loop
from support import POOLED_SETTINGS, QUICK_SETTINGS, read_csv, run_command

CACHE_ENTRY = {"pixels": np.random.default_rng(0).integers(256, size=10_000, dtype=np.uint8)}


def build_train_arguments(phantoms, directory):
    settings = [f"--set={key}={value}" for key, value in QUICK_SETTINGS.items()]
    return [
        "train",
        str(phantoms),
        "--folds=3",
        *settings,
        f"--out={directory / 'run'}",
        f"--export={directory / 'model'}",
    ]


def read_predictions(directory):
    return read_csv(directory / "predictions.csv")


def is_process_group_alive(process):
    listing = subprocess.check_output(["ps", "-eo", "pgid=,stat="], text=True)
    return any(
        int(group) == process.pid and state[0] != "Z" for group, state in map(str.split, listing.splitlines())
    )


def kill_train(phantoms, directory, trigger_pattern):
    """Start `train`, and send SIGKILL once `trigger_pattern` matches in `directory`. No child may remain."""
    command = [sys.executable, "-m", "mammo_tf", *build_train_arguments(phantoms, directory)]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            wait_until(lambda: process.poll() is not None or any(directory.glob(trigger_pattern)), 600)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (directory / "model").exists()
    wait_until(lambda: not is_process_group_alive(process), 20)


def test_a_killed_and_then_interrupted_run_resumes_to_the_same_result_as_a_new_version(
    run, train, phantoms, tmp_path, monkeypatch
):
    kill_train(phantoms, tmp_path, "run/stages/*/fold-1")
    fits, fit = [], ESTIMATORS["local"].fit

    def interrupt_second_fit(*arguments):
        fits.append(arguments)
        if len(fits) == 2:
            raise KeyboardInterrupt
        return fit(*arguments)

    monkeypatch.setattr(ESTIMATORS["local"], "fit", interrupt_second_fit)
    options = {"out": tmp_path / "run", "export": shutil.copytree(run.model.parent, tmp_path / "export")}
    with pytest.raises(KeyboardInterrupt):
        train(folds=3, **options)
    assert not list(tmp_path.rglob(".partial*"))
    resumed = train(folds=3, graph=False, **options)
    assert len(fits) == 4  # fold 2, fold 3 twice, and the final model
    assert read_predictions(resumed.folder) == read_predictions(run.folder)
    assert resumed.model.name == "2"


@pytest.mark.slow
def test_after_sigkill_while_reading_or_exporting_the_same_command_gives_the_same_result(
    run, phantoms, tmp_path, monkeypatch
):
    monkeypatch.setenv("MAMMO_TF_CACHE", str(tmp_path / "cache"))
    for trigger_pattern in ("cache/arrays/*.blosc", "run/stages/*/final"):
        kill_train(phantoms, tmp_path, trigger_pattern)
    run_command(*build_train_arguments(phantoms, tmp_path), check=True)
    assert read_predictions(tmp_path / "run") == read_predictions(run.folder)
    assert not [*(tmp_path / "run").rglob(".partial*"), *(tmp_path / "model").rglob(".partial*")]


def test_sigint_while_reading_exits_without_a_traceback(phantoms, tmp_path):
    command = [sys.executable, "-m", "mammo_tf", *build_train_arguments(phantoms, tmp_path)]
    environment = os.environ | {"MAMMO_TF_CACHE": str(tmp_path / "cache")}

    def restore_sigint_handler():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    process = subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint_handler
    )
    try:
        while len(list(tmp_path.glob("cache/arrays/*.blosc"))) < 5:
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert (process.returncode, errors.split()[-1], "Traceback" in errors) == (130, "Stopped.", False)


@pytest.mark.slow
def test_fine_tuning_resumes_from_its_last_epoch_with_the_same_result(train, phantoms, tmp_path, monkeypatch):
    settings = {
        "training.fine_tune": "all",
        "training.epochs": 3,
        "augment.copies": 2,
        "view.size": [64, 64],
    }
    settings |= {"network.backbone": "alexnet", "network.weights": "random", "training.batch_size": 16}
    options = {
        "labels": phantoms / "split.csv",
        "graph": False,
        "settings": settings | POOLED_SETTINGS | {"training.validation_share": 0.3},
    }
    uninterrupted, epochs, train_epoch = train(**options), [], loop.Trainer._train_epoch

    def interrupt_second_epoch(trainer, batches, count, title):
        epochs.append(title[6])
        if len(epochs) == 2:
            raise KeyboardInterrupt
        return train_epoch(trainer, batches, count, title)

    monkeypatch.setattr(loop.Trainer, "_train_epoch", interrupt_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        train(**options, out=tmp_path / "run")
    assert read_predictions(train(**options, out=tmp_path / "run").folder) == read_predictions(
        uninterrupted.folder
    )
    assert "".join(epochs) == "1223"


@pytest.mark.slow
def test_a_full_disk_leaves_no_version_and_the_export_is_made_later(phantoms, tmp_path, monkeypatch, capsys):
    def raise_disk_full(source, temporary_path):
        temporary_path.mkdir()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("mammo_tf.runs.blessing._verify_export", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(versions, "shutil", type("FullDisk", (), {"copytree": raise_disk_full}))
        assert main(build_train_arguments(phantoms, tmp_path)) == 1
    assert capsys.readouterr().err.endswith("No space left on device\n")
    assert [path.name for path in (tmp_path / "model").iterdir() if path.is_dir()] == []
    assert main(build_train_arguments(phantoms, tmp_path)) == 0
    assert (tmp_path / "model/1/saved_model.pb").is_file()


@pytest.mark.slow
def test_with_a_full_cache_the_result_is_the_same(run, train, tmp_path, monkeypatch):
    monkeypatch.setenv("MAMMO_TF_CACHE", str(tmp_path))
    monkeypatch.setenv("MAMMO_TF_CACHE_GB", "0.0002")
    assert read_predictions(train(folds=3, graph=False).folder) == read_predictions(run.folder)
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.blosc")) <= 200_000


@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.5, 0.999])
def test_a_truncated_entry_is_a_cache_miss(tmp_path, kept_fraction):
    store, key = cache.Cache(tmp_path), "a" * 64
    store.put(key, CACHE_ENTRY)
    assert (store.get(key)["pixels"] == CACHE_ENTRY["pixels"]).all()
    [path] = tmp_path.iterdir()
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    assert store.get(key) is None


def test_the_cache_evicts_the_least_recently_used_entries_and_can_be_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("MAMMO_TF_CACHE", str(tmp_path))
    monkeypatch.setenv("MAMMO_TF_CACHE_GB", "0.000035")
    keys = {letter: letter * 64 for letter in "abcdef"}
    for age, key in enumerate(map(keys.get, "abc"), start=1):
        assert cache.Cache().put(key, CACHE_ENTRY)
        os.utime(tmp_path / f"arrays/{key}.blosc", (age, age))
    store = cache.Cache()
    store.get(keys["a"])
    assert [store.put(keys[key], CACHE_ENTRY) for key in "def"] == [True, True, False]
    assert sorted(path.stem[0] for path in store.directory.iterdir()) == ["a", "d", "e"]
    (store.directory / "mine.npz").touch()
    assert main(["cache", "--clear"]) == 0
    assert [path.name for path in tmp_path.rglob("*.*")] == ["mine.npz"]


@pytest.mark.slow
def test_concurrent_runs_share_a_cache_and_an_export_directory(run, phantoms, tmp_path):
    environment = os.environ | {"MAMMO_TF_CACHE": str(tmp_path / "cache")}
    commands = [
        [
            sys.executable,
            "-m",
            "mammo_tf",
            *build_train_arguments(phantoms, tmp_path),
            f"--out={tmp_path / n}",
        ]
        for n in "ab"
    ]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]
    assert (
        read_predictions(tmp_path / "a") == read_predictions(tmp_path / "b") == read_predictions(run.folder)
    )
    assert sorted(versions.list_versions(tmp_path / "model")) == [1, 2]


def test_an_image_gets_the_same_prediction_at_any_bit_depth(run, phantoms, tmp_path):
    source = phantoms / "images/phantom000_L.dcm"
    pixels_16_bit = mammo_tf.read_mammogram(source).pixels
    pixels_8_bit = np.rint(pixels_16_bit / 257).astype(np.uint8)
    variants = [
        pixels_16_bit,
        np.rint(pixels_16_bit / 65535 * 4095).astype(np.uint16),
        pixels_8_bit,
        np.dstack([pixels_8_bit] * 4),
    ]
    for index, pixels in enumerate(variants):
        (tmp_path / f"{index}.png").write_bytes(imagecodecs.png_encode(pixels))
    expected, *scores = (
        prediction.probabilities["abnormal"]
        for prediction in mammo_tf.predict([source, tmp_path], model=run.model)
    )
    assert scores[:2] == pytest.approx([expected] * 2, abs=1e-3)
    assert scores[2] == scores[3] == pytest.approx(expected, abs=0.02)
