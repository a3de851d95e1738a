"""Reading in worker processes, so that a decoder crash, timeout or memory overrun affects only one file."""

import contextlib
import functools
import itertools
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from queue import LifoQueue
from typing import Any, TypeVar

import loky
import numpy as np

from mammo_tf.errors import ImageError
from mammo_tf.parallel import WORKER_COUNT, create_process_pool, map_in_threads
from mammo_tf.reading.header import Header
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.reading.reader import read_header, read_mammogram

Result = TypeVar("Result")
READ_TIMEOUT_SECONDS = 120
MAX_MEMORY_BYTES = 4 * 2**30
_HEADER_CHUNK_SIZE = 64


_worker_sockets: list[socket.socket] = []
"""In a worker process, its end of the socket pair."""


def _register_socket(connection: socket.socket) -> None:
    _worker_sockets.append(connection)


def _send_pixels(pixels: memoryview) -> None:
    with contextlib.suppress(ConnectionError):  # the parent was killed
        _worker_sockets[0].sendall(pixels)


def _read_and_send(path: Path) -> tuple[tuple[int, ...], dict[str, Any]]:
    mammogram = read_mammogram(path)
    # Not a daemon thread: loky may stop a worker whose memory has grown as soon as it returns a result.
    threading.Thread(target=_send_pixels, args=[np.ascontiguousarray(mammogram.pixels).data]).start()
    metadata = {name: value for name, value in vars(mammogram).items() if name != "pixels"}
    return mammogram.pixels.shape, metadata


class _Worker:
    """A worker process. It returns pixels through a socket, as pickling them is slower than reading them."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._parent_socket, self._child_socket = socket.socketpair()
        self._parent_socket.settimeout(timeout)
        initializer = functools.partial(_register_socket, self._child_socket)
        self._pool = create_process_pool(1, MAX_MEMORY_BYTES, initializer)

    def call(self, function: Callable[[Any], Result], argument: object) -> Result:
        result: Result = self._pool.submit(function, argument).result(self._timeout)
        return result

    def start(self) -> None:
        self._pool.submit(_read_headers, [])

    def read(self, path: Path) -> Mammogram:
        shape, metadata = self.call(_read_and_send, path)
        pixels = np.empty(shape, np.uint16)
        with self._parent_socket.makefile("rb") as stream:
            stream.readinto(pixels.data.cast("B"))
        return Mammogram(pixels, **metadata)

    def kill(self) -> None:
        self._pool.shutdown(kill_workers=True)
        self._parent_socket.close()
        self._child_socket.close()


class ReaderPool:
    """Worker processes that read files, each call with a memory limit and a `timeout` in seconds.

    Each worker has its own executor, because a crash fails all pending tasks of an executor.

    Thread-safe.
    """

    def __init__(self, timeout: float = READ_TIMEOUT_SECONDS) -> None:
        self._timeout = timeout
        self._idle_workers: LifoQueue[_Worker] = LifoQueue()
        for _ in range(WORKER_COUNT):
            self._idle_workers.put(_Worker(timeout))

    def start(self) -> None:
        """Start the first worker early, so that its imports overlap with the caller's start-up."""
        worker = self._idle_workers.get()
        worker.start()
        self._idle_workers.put(worker)

    def _run_on_worker(self, task: Callable[[_Worker], Result]) -> Result | ImageError:
        worker = self._idle_workers.get()
        try:
            return task(worker)
        except ImageError as error:
            return error
        except BaseException as error:
            # Restart the worker, or pixels left in its socket would be read as those of the next file.
            worker.kill()
            worker = _Worker(self._timeout)
            match error:
                case MemoryError():
                    return ImageError(f"reading took more than {MAX_MEMORY_BYTES // 2**30} GiB of memory")
                case TimeoutError():
                    return ImageError(f"reading took more than {self._timeout:g} s")
                case loky.BrokenProcessPool():
                    return ImageError("the file crashed its decoder")
            raise
        finally:
            self._idle_workers.put(worker)

    def call(self, function: Callable[[Any], Result], argument: object) -> Result | ImageError:
        """Run `function(argument)` in a worker. A crash, timeout or ImageError is returned as ImageError."""
        return self._run_on_worker(lambda worker: worker.call(function, argument))

    def read(self, path: Path) -> Mammogram | ImageError:
        """Read the file at `path`, or return the ImageError."""
        return self._run_on_worker(lambda worker: worker.read(path.absolute()))

    def read_all(self, paths: Iterable[Path]) -> Iterator[Mammogram | ImageError]:
        """Read `paths` in parallel, preserving order."""
        return map_in_threads(self.read, paths)

    def map(
        self, function: Callable[[Any], Result], arguments: Iterable[Any]
    ) -> Iterator[Result | ImageError]:
        """Apply `call` to each of `arguments` in parallel, preserving order."""
        return map_in_threads(functools.partial(self.call, function), arguments)

    def read_headers(self, paths: Sequence[Path]) -> Iterator[Header]:
        """Read the headers of `paths` in parallel, preserving order."""
        chunks = (paths[i : i + _HEADER_CHUNK_SIZE] for i in range(0, len(paths), _HEADER_CHUNK_SIZE))
        return itertools.chain.from_iterable(map_in_threads(self._read_header_chunk, chunks))

    def _read_header_chunk(self, paths: Sequence[Path]) -> list[Header]:
        headers = self.call(_read_headers, [path.absolute() for path in paths])
        if not isinstance(headers, ImageError):
            return headers
        if len(paths) == 1:
            return [Header(error=headers)]
        return [self._read_header_chunk([path])[0] for path in paths]


@functools.cache
def get_reader_pool() -> ReaderPool:
    """Return the process-wide ReaderPool. It is cached, as starting a worker takes longer than a read."""
    return ReaderPool()


def _read_headers(paths: list[Path]) -> list[Header]:
    return [read_header(path) for path in paths]
