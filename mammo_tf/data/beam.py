"""Distribute work over an Apache Beam runner whose workers share this process's file system."""

import importlib.util
import logging
import multiprocessing
import os
import pickle
import shlex
import shutil
import stat
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from mammo_tf.errors import InputError, MammoError
from mammo_tf.files import write_atomically
from mammo_tf.parallel import WORKER_COUNT
from mammo_tf.progress import show_spinner
from mammo_tf.reading.header import Header
from mammo_tf.reading.workers import get_reader_pool

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_BATCH_SIZE = 256
_MAX_INCREMENTAL_BATCH_SIZE, _BATCHES_PER_PIPELINE = 32, 128
# User options override these. Beam's default runner would require a download.
_DEFAULT_ARGUMENTS = [
    "--runner=FnApiRunner",
    "--direct_running_mode=multi_processing",
    f"--direct_num_workers={WORKER_COUNT}",
]
_RUNNER_ALIASES = {"daskrunner": "apache_beam.runners.dask.dask_runner.DaskRunner"}
_GROUP_SHARED_MODE = stat.S_ISGID | 0o770
# One batch uses all cores, and the umask is process-wide.
_batch_lock = threading.Lock()


class BeamJob:
    """Context manager that runs functions on Beam workers and owns a shared temporary directory.

    Workers write only to that directory. It is private to the user, unless `--temp_location` has the setgid
    bit, in which case its group has access too.
    """

    def __init__(self, options: str) -> None:
        if importlib.util.find_spec("apache_beam") is None:
            raise InputError("--beam needs Apache Beam. Install mammo-tf with its extra [beam], or [dask].")
        if not logging.root.handlers:  # otherwise Beam adds a handler that prints its log messages
            logging.root.addHandler(logging.NullHandler())
        from apache_beam.options.pipeline_options import PipelineOptions

        try:
            self._arguments = [*_DEFAULT_ARGUMENTS, *shlex.split(options)]
        except ValueError as error:
            raise InputError(f"The options of --beam cannot be read: {error}.") from error
        parsed = PipelineOptions(self._arguments).get_all_options()
        runner = _RUNNER_ALIASES.get(parsed["runner"].casefold(), parsed["runner"])
        self._arguments.append(f"--runner={runner}")
        if "--dask_npartitions" not in options:  # otherwise Dask assigns 128 batches to one worker
            self._arguments.insert(0, "--dask_partition_size=1")
        self._temp_location = parsed["temp_location"] and Path(parsed["temp_location"]).absolute()
        if self._temp_location and not self._temp_location.is_dir():
            raise InputError(
                f"--temp_location must be a directory that the workers share, got {self._temp_location}."
            )

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="mammo-tf-", dir=self._temp_location))
        if self.directory.parent.stat().st_mode & stat.S_ISGID:
            self.directory.chmod(_GROUP_SHARED_MODE)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.directory)

    def stage_path(self, source: Path) -> Path:
        """Copy the file or directory `source` to where the workers can read it, and return the new path."""
        staged_path = self.directory / source.name
        for path in filter(Path.is_file, (source, *source.rglob("*"))):
            target = staged_path / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        for path in (staged_path, *staged_path.rglob("*")):
            path.chmod(0o750 | stat.S_ISGID if path.is_dir() else 0o640)
        return staged_path

    def map(
        self,
        function: Callable[[Sequence[Item]], Sequence[Result]],
        items: Sequence[Item],
        title: str,
        *,
        incremental: bool = False,
    ) -> Iterator[Result]:
        """Apply `function` to batches of `items` on the workers, and yield the results in order.

        A pipeline yields no result until it ends, so `incremental` runs several short ones sequentially.
        """
        max_size = _MAX_INCREMENTAL_BATCH_SIZE if incremental else _MAX_BATCH_SIZE
        batch_size = min(len(items) // (2 * WORKER_COUNT) + 1, max_size)
        tasks = [
            (str(self.directory / f"part-{start}"), pickle.dumps(items[start : start + batch_size]))
            for start in range(0, len(items), batch_size)
        ]
        task_count = _BATCHES_PER_PIPELINE if incremental else len(tasks) + 1
        for offset in range(0, len(tasks), task_count):
            self._run_pipeline(function, pipeline_tasks := tasks[offset : offset + task_count], title)
            for result_path, _ in pipeline_tasks:
                yield from pickle.loads(Path(result_path).read_bytes())

    def _run_pipeline(
        self, function: Callable[[Any], Any], tasks: list[tuple[str, bytes]], title: str
    ) -> None:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        pipeline = None
        try:
            pipeline = beam.Pipeline(options=PipelineOptions(self._arguments))
            with show_spinner(f"{title} on Beam"), warnings.catch_warnings(), pipeline:
                warnings.filterwarnings("ignore", "Sending large graph")  # Dask, about the weights
                pipeline | beam.Create(tasks) | beam.Reshuffle() | beam.Map(_run_batch, function)
        except MammoError:
            raise
        except Exception as error:  # the type depends on the runner; the message may be a full traceback
            cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
            raise MammoError(f"The Beam job failed: {cause}") from error
        finally:
            # Beam leaves Dask's client open, and its pending batches queued.
            if client := getattr(getattr(pipeline, "result", None), "client", None):
                client.close()


def _run_batch(task: tuple[str, bytes], function: Callable[[Any], Any]) -> None:
    """Run one batch. Idempotent, because a runner may retry it."""
    result_path, batch = Path(task[0]), task[1]
    if not os.access(result_path.parent, os.W_OK):
        raise InputError(
            f"A worker cannot write to {result_path.parent}. Set --temp_location to a shared directory. "
            "If workers run as another user, give it their group and the setgid bit; see docs/scale.md."
        )
    # Dask workers are daemons, which cannot have children. The reader processes exit with their parent.
    multiprocessing.current_process().daemon = False
    with _batch_lock:
        previous_umask = os.umask(0o007)
        try:
            with write_atomically(result_path) as temporary_path:
                temporary_path.write_bytes(pickle.dumps(function(pickle.loads(batch))))
        finally:
            os.umask(previous_umask)


def map_files(
    function: Callable[[Sequence[Path]], Sequence[Result]], paths: Sequence[Path], options: str, title: str
) -> list[Result]:
    """Apply `function` to batches of `paths` on the workers."""
    with BeamJob(options) as job:
        return list(job.map(function, [path.absolute() for path in paths], title))


def create_header_reader(options: str | None) -> Callable[[Sequence[Path]], list[Header]] | None:
    """Return a function that reads headers on the workers, or None if `options` is None."""
    return (
        None if options is None else lambda paths: map_files(_read_headers, paths, options, "Reading headers")
    )


def _read_headers(paths: Sequence[Path]) -> list[Header]:
    return list(get_reader_pool().read_headers(paths))
