"""A Dask scheduler and two workers as separate processes on the loopback interface."""

import contextlib
import os
import signal
import subprocess
import sys

from distributed import Client

from exams import find_free_port


@contextlib.contextmanager
def start_cluster(directory, **worker_options):
    """Yield the Beam options and the worker processes. `worker_options` go to the workers' `Popen`."""
    port, dask_command = find_free_port(), [sys.executable, "-m", "dask"]
    address, loopback_flags = f"tcp://127.0.0.1:{port}", ["--host=127.0.0.1", "--no-dashboard"]
    loopback_flags.append("--dashboard-address=127.0.0.1:0")
    worker_command = [
        *dask_command,
        "worker",
        address,
        *loopback_flags,
        "--nthreads=1",
        "--memory-limit=0",
        "--no-nanny",
    ]
    options = {"cwd": directory, "start_new_session": True, "env": os.environ | {"HOME": str(directory)}}
    processes = [subprocess.Popen([*dask_command, "scheduler", f"--port={port}", *loopback_flags], **options)]
    try:
        processes += [
            subprocess.Popen([*worker_command, f"--local-directory={directory}"], **options, **worker_options)
            for _ in range(2)
        ]
        with Client(address, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        yield f"--runner=DaskRunner --dask_client_address={address}", processes[1:]
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
