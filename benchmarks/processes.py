"""Helpers that run mammo-tf commands as subprocesses."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = [sys.executable, "-m", "mammo_tf"]


def measure_command(*arguments, stdout=subprocess.DEVNULL, exit_codes=(0,)):
    """Run a command, and return its wall time in seconds and its largest process's peak memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen([*PROGRAM, *arguments], stdout=stdout)
    _, status, usage = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in exit_codes:
        sys.exit(f"{arguments[0]} failed with exit code {code}, expected one of {exit_codes}.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def read_memory_mb(pid, field):
    """Return the memory `field`, such as VmRSS, of process `pid` in MB."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@contextlib.contextmanager
def run_server(model):
    """Serve `model` under the name mammo, and yield the process and its address."""
    command = [*PROGRAM, "serve", model, "--port=0", "--name=mammo"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server, re.search(r"127\.0\.0\.1:\d+", server.stderr.readline())[0]
        finally:
            server.terminate()
