from support import run_python

REPORT_SKIPPED_FILE = """
from pathlib import Path
from mammo_tf.progress import track_progress
from mammo_tf.reading.file_discovery import find_images
find_images([Path({directory!r})])
list(track_progress(range(3), "Counting", 3))
"""


def run_with_logging_setup(directory, setup_code):
    """Run `setup_code`, then code that logs one message and shows one progress bar."""
    (directory / "image.png").touch()
    (directory / "notes.txt").touch()
    code = f"import logging, sys, mammo_tf; logger = logging.getLogger('mammo_tf'); {setup_code}"
    return run_python("-c", code + REPORT_SKIPPED_FILE.format(directory=str(directory)), check=True)


def test_messages_are_printed_once_on_standard_error(tmp_path):
    result = run_with_logging_setup(tmp_path, "logging.basicConfig(level=logging.INFO)")
    assert (result.stdout, result.stderr.count("Passed over"), "Counting" in result.stderr) == ("", 1, True)


def test_the_logger_level_silences_messages_and_progress_bars(tmp_path):
    assert run_with_logging_setup(tmp_path, "logger.setLevel(logging.ERROR)").stderr.strip() == ""


def test_a_handler_captures_messages(tmp_path):
    result = run_with_logging_setup(tmp_path, "logger.handlers = [logging.StreamHandler(sys.stdout)]")
    assert ("Passed over" in result.stdout, "Passed over" in result.stderr) == (True, False)


def test_dir_lists_the_api_without_importing_it():
    code = "import sys, mammo_tf; print(*dir(mammo_tf), *{'numpy', 'tensorflow'} & set(sys.modules))"
    names = set(run_python("-c", code, check=True).stdout.split())
    assert {"InputError", "Predictor", "predict", "train_model"} <= names
    assert not names & {"numpy", "tensorflow"}
