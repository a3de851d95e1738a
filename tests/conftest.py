import gc
import os
import pickle
import sys

import imagecodecs
import pytest
from filelock import FileLock
from hypothesis import settings
from threadpoolctl import threadpool_limits

import mammo_tf
from mammo_tf.data.cache import hash_file
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.phantoms.dataset import write_dataset
from mammo_tf.workflows.planning import resolve_options
from support import QUICK_SETTINGS, REAL_DATA, read_csv, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# The slowest files start first, so that the workers finish at the same time.
FIRST_PATHS = ("tests/test_tutorial.py", "tests/workflows/", "tests/serving/", "tests/pacs/", "tests/cli/")
MAX_SESSIONS = 6


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="exit with status 1 if a test is skipped")


def pytest_configure():
    # Without cached bytecode, each subprocess takes 20 s instead of 5 s to import TensorFlow.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Idle BLAS and OpenMP threads busy-wait, which takes CPU time from the other worker.
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    threadpool_limits(1)
    gc.set_threshold(50_000)  # as in the CLI, because tracing creates many long-lived objects


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in FIRST_PATHS])


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not REAL_DATA.is_dir():
        pytest.skip(f"{REAL_DATA} does not exist")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--fail-on-skip") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nERROR: --fail-on-skip is set, and the tests listed below were skipped.")
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def shared_root(tmp_path_factory):
    """The temporary directory of this session that all xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(shared_root):
    """One cache for all workers, which also holds the built-in model's export."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAMMO_TF_CACHE", str(shared_root / "cache"))
        yield


@pytest.fixture(scope="session")
def build_once(shared_root):
    def build_once(name, build):
        """Return `build(directory)`, which only the first worker calls. Tests must not modify its files."""
        directory, result_path = shared_root / name, shared_root / f"{name}.pickle"
        with FileLock(shared_root / f"{name}.lock"):
            if not result_path.exists():
                directory.mkdir(exist_ok=True)
                result_path.write_bytes(pickle.dumps(build(directory)))
        return pickle.loads(result_path.read_bytes())

    return build_once


@pytest.fixture(scope="session")
def phantoms(build_once):
    """20 patients. In split.csv the last four are the test split."""
    return build_once("phantoms", write_phantoms)


def write_phantoms(directory):
    write_dataset(directory, range(20), rows=256)
    return write_split_sheet(directory)


def write_split_sheet(directory):
    rows = read_csv(directory / "labels.csv")
    write_rows(
        directory / "split.csv",
        [row | {"split": "train" if n < 32 else "test"} for n, row in enumerate(rows)],
    )
    return directory


@pytest.fixture(scope="session")
def clusters(build_once):
    """Like `phantoms`, as 0.2 mm PNGs. Nine in ten have a calcification cluster, and half have a mass."""
    return build_once("clusters", write_clusters)


def write_clusters(directory):
    rows = []
    for n in range(40):
        phantom = make_phantom(
            n + 40 * (n == 9), mass=n % 2 == 0, cluster=n % 10 != 9, rows=320, height_mm=64
        )
        (directory / f"{n}.png").write_bytes(imagecodecs.png_encode(phantom.pixels))
        label = "normal" if n % 2 else "abnormal"
        rows.append(
            {"image": f"{n}.png", "patient_id": f"phantom0{n // 2}", "label": label, "pixel_spacing_mm": 0.2}
        )
    write_rows(directory / "labels.csv", rows)
    return write_split_sheet(directory)


def get_output_options(directory):
    return {"out": directory / "run", "export": directory / "mammo"}


@pytest.fixture(scope="session")
def reuse_sessions():
    """Reuse the session of a recently loaded SavedModel with the same content, as a load takes 6 s."""
    from mammo_tf.serving import loading

    sessions, load_session = {}, loading.load_session

    def get_session(directory):
        paths = [directory / "saved_model.pb", *sorted(directory.glob("variables/*"))]
        key = tuple(map(hash_file, paths))
        sessions[key] = session = sessions.pop(key, None) or load_session(directory)
        for old_key in list(sessions)[:-MAX_SESSIONS]:
            del sessions[old_key]
        return session

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_session", get_session)
        yield


@pytest.fixture(scope="session")
def train(phantoms, tmp_path_factory, reuse_sessions):
    def train(data=phantoms, settings=(), *, graph=True, checked=False, figures=False, **options):
        """Train a small model.

        Three slow steps are optional: `graph` writes the SavedModel, `checked` verifies it, and `figures`
        renders the plots of the classifier, the report and TensorBoard.
        """
        from mammo_tf.framework import tf

        options = get_output_options(tmp_path_factory.mktemp("trained")) | options
        with pytest.MonkeyPatch.context() as patch:
            if not checked:
                patch.setattr("mammo_tf.runs.blessing._verify_export", lambda *_: None)
            if not figures:
                patch.setattr("mammo_tf.workflows.training_stages._Stages._draw_figures", lambda *_: None)
                patch.setattr(
                    "mammo_tf.reporting.tensorboard.TensorBoardWriter.write_figure", lambda *_: None
                )
                patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
            if not graph:
                patch.setattr(
                    "mammo_tf.workflows.training_stages.save_model",
                    lambda path, **_: path.mkdir() or tf.Graph(),
                )
            unused_keys = resolve_options(
                {name: value for name, value in options.items() if name in ("pipeline", "crops")},
                QUICK_SETTINGS | dict(settings),
            )[1]
            quick_settings = {key: value for key, value in QUICK_SETTINGS.items() if key not in unused_keys}
            return mammo_tf.train_model(data, settings=quick_settings | dict(settings), **options)

    return train


@pytest.fixture(scope="session")
def run(train, build_once):
    """A run of the default pipeline with `QUICK_SETTINGS` and three folds."""
    options = {"folds": 3, "checked": True, "figures": True}
    return build_once("default-run", lambda path: train(**options, **get_output_options(path)))


@pytest.fixture(scope="session")
def split_run(train, phantoms, build_once):
    """Like `run`, on the split of split.csv and without a SavedModel."""
    options = {"labels": phantoms / "split.csv", "graph": False}
    return build_once("split-run", lambda path: train(**options, **get_output_options(path)))


@pytest.fixture(scope="session")
def server(run):
    from mammo_tf.serving.server import ModelServer

    server = ModelServer(run.model.parent, port=0)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def png(tmp_path_factory):
    path = tmp_path_factory.mktemp("png") / "phantom.png"
    path.write_bytes(
        imagecodecs.png_encode(
            (make_phantom(99, cluster=True, rows=900, height_mm=240).pixels >> 4).astype("uint8")
        )
    )
    return path


@pytest.fixture(scope="session")
def builtin(reuse_sessions):
    return mammo_tf.Predictor()
