"""Process pools, and an order-preserving parallel map with bounded prefetch."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import loky

from mammo_tf.memory import reuse_freed_memory

Result = TypeVar("Result")
WORKER_COUNT: int = min(loky.cpu_count(), 8)
_IDLE_TIMEOUT_SECONDS = 60
_CANCEL_POLL_SECONDS = 0.1


def create_process_pool(
    worker_count: int, max_memory_bytes: int | None = None, initializer: Callable[[], object] = tuple
) -> loky.ProcessPoolExecutor:
    """Create a pool whose workers ignore SIGINT, exit with their parent, and obey `max_memory_bytes`."""
    # One thread each: idle BLAS threads would count against the memory limit. The parent reports crashes.
    environment = {"OPENBLAS_NUM_THREADS": "1", "PYTHONFAULTHANDLER": ""}
    return loky.ProcessPoolExecutor(
        worker_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(max_memory_bytes, initializer),
        env=environment,
    )


def _initialize_worker(max_memory_bytes: int | None, initializer: Callable[[], object]) -> None:
    reuse_freed_memory()
    initializer()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    if max_memory_bytes and sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # a lower limit is already set
            resource.setrlimit(resource.RLIMIT_DATA, (max_memory_bytes, max_memory_bytes))
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when the process `parent_pid` ends, since a killed parent cannot stop its workers."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def map_parallel(
    function: Callable[..., Result],
    tasks: Iterable[tuple[Any, ...]],
    pool: Executor | None = None,
    max_pending: int = 2 * WORKER_COUNT,
    on_interrupt: Callable[[], object] = tuple,
) -> Iterator[Result]:
    """Yield `function(*task)` for each of `tasks` in order, using `pool` or a new one, then shut it down.

    After a KeyboardInterrupt, `on_interrupt` is called repeatedly until the running tasks have ended.
    """
    with pool or create_process_pool(WORKER_COUNT) as executor:
        pending: deque[Future[Result]] = deque()

        def pop_result() -> Result:
            wait([pending[0]])
            return pending.popleft().result()

        try:
            for task in tasks:
                pending.append(executor.submit(function, *task))
                if len(pending) > max_pending:
                    yield pop_result()
            while pending:
                yield pop_result()
        except KeyboardInterrupt:
            while running := [future for future in pending if not (future.cancel() or future.done())]:
                on_interrupt()
                wait(running, _CANCEL_POLL_SECONDS)
            raise


def map_in_threads(function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, using WORKER_COUNT threads."""
    return map_parallel(function, zip(items), ThreadPoolExecutor(WORKER_COUNT))
