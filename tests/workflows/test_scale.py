import hashlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mammo_tf
from dask_cluster import start_cluster
from exams import wait_until
from mammo_tf.data.beam import BeamJob
from mammo_tf.data.preprocessing import Preprocessor
from mammo_tf.reading.workers import ReaderPool
from support import read_csv, run_python


@pytest.mark.parametrize(
    "beam",
    [
        pytest.param("--direct_running_mode=multi_threading", id="threads"),
        pytest.param("--direct_num_workers=2", id="processes", marks=pytest.mark.slow),
    ],
)
def test_beams_workers_give_the_same_run_and_the_same_predictions(
    split_run, server, train, phantoms, tmp_path, monkeypatch, beam
):
    stream_entries, test_thread = Preprocessor._stream_entries, threading.current_thread()

    def stream_in_workers_only(*arguments, **options):
        assert threading.current_thread() is not test_thread
        return stream_entries(*arguments, **options)

    monkeypatch.setenv("MAMMO_TF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("mammo_tf.data.beam.WORKER_COUNT", 1)  # two batches, as each one is traced anew
    monkeypatch.setattr(Preprocessor, "_stream_entries", stream_in_workers_only)
    beam_run = train(labels=phantoms / "split.csv", graph=False, beam=beam)
    assert read_csv(beam_run.folder / "predictions.csv") == read_csv(split_run.folder / "predictions.csv")
    files = [*sorted((phantoms / "images").iterdir())[:5], Path("absent")]
    predictions = mammo_tf.predict(files, server=server.address, heatmaps=tmp_path / "heat", beam=beam)
    assert predictions == mammo_tf.predict(files, server=server.address)
    assert len(list((tmp_path / "heat").iterdir())) == 5


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_run_although_a_worker_is_killed(run, train, tmp_path, monkeypatch):
    def kill_when_busy(worker):
        wait_until(lambda: list(tmp_path.glob("mammo-tf-*/*.blosc")), 300)
        worker.kill()

    monkeypatch.setenv("MAMMO_TF_CACHE", str(tmp_path / "cache"))
    # Only the workers can read and transform.
    monkeypatch.delattr(Preprocessor, "_stream_entries")
    monkeypatch.delattr(ReaderPool, "read_headers")
    monkeypatch.setattr("hashlib.file_digest", make_guarded_digest(run.record["data"]))
    with start_cluster(tmp_path) as (options, workers), ThreadPoolExecutor() as pool:
        kill_future = pool.submit(kill_when_busy, workers[0])
        distributed_run = train(folds=3, graph=False, beam=f"{options} --temp_location={tmp_path}")
        kill_future.result()
    assert read_csv(distributed_run.folder / "predictions.csv") == read_csv(run.folder / "predictions.csv")
    assert not list(tmp_path.glob("mammo-tf-*"))


def make_guarded_digest(directory, original=hashlib.file_digest):
    def file_digest(file, name):
        assert not file.name.startswith(directory)
        return original(file, name)

    return file_digest


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start workers as another user")
def test_workers_of_another_user_need_only_the_groups_directory(run, phantoms):
    user_options = {"user": 54321, "group": 54321, "extra_groups": [group_id := 54322]}
    try:
        subprocess.run([sys.executable, "-c", "import mammo_tf.cli"], cwd="/", check=True, **user_options)
    except (PermissionError, subprocess.CalledProcessError):
        pytest.skip("other users cannot run this installation")
    with tempfile.TemporaryDirectory() as name:
        shared_directory = Path(name)
        os.chown(shared_directory, 0, group_id)
        shared_directory.chmod(0o770)
        files = [shutil.copy(file, shared_directory) for file in sorted((phantoms / "images").iterdir())[:5]]
        predictor = mammo_tf.Predictor(model=run.model)
        with start_cluster(shared_directory, **user_options) as (options, _):
            beam = f"{options} --temp_location={shared_directory}"
            with pytest.raises(mammo_tf.MammoError, match="setgid bit"):
                list(predictor.predict(files, beam=beam))
            shared_directory.chmod(stat.S_ISGID | 0o770)
            predictions = list(predictor.predict(files, pictures=shared_directory / "pictures", beam=beam))
        assert predictions == list(predictor.predict(files))
        assert [path.stat().st_uid for path in (shared_directory / "pictures").iterdir()] == [0] * 5


@pytest.mark.parametrize(
    ("location_mode", "expected_mode"), [(0o1777, 0o700), (0o2770, 0o2770), (0o2777, 0o2770)]
)
def test_a_job_directory_is_never_world_accessible(tmp_path, location_mode, expected_mode):
    tmp_path.chmod(location_mode)
    with BeamJob(f"--temp_location={tmp_path}") as beam:
        assert stat.S_IMODE(beam.directory.stat().st_mode) == expected_mode
    assert not list(tmp_path.iterdir())


def test_stepwise_map_yields_results_before_it_processes_the_last_items(tmp_path, monkeypatch):
    monkeypatch.setattr("mammo_tf.data.beam._MAX_INCREMENTAL_BATCH_SIZE", 2)
    monkeypatch.setattr("mammo_tf.data.beam._BATCHES_PER_PIPELINE", 2)
    with BeamJob(f"--direct_running_mode=in_memory --direct_num_workers=1 --temp_location={tmp_path}") as job:
        results = job.map(list, range(9), "Counting", incremental=True)
        assert (next(results), len(list(job.directory.iterdir()))) == (0, 2)
        assert list(results) == list(range(1, 9))


@pytest.mark.slow
def test_fine_tuning_is_mirrored_in_half_precision_and_exported_in_single(phantoms, tmp_path):
    script = Path(__file__).with_name("on_two_devices.py")
    result = run_python(script, phantoms, tmp_path, env=os.environ | {"PYTHONPATH": str(script.parents[1])})
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["2", "float16", "2", "True", "False"]
