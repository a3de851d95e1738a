"""Harness shared by all jobs. Each job runs in a separate process, possibly in another environment."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

CORE_COUNT = len(os.sched_getaffinity(0))
SIZE = (512, 320)
IMAGENET_MEAN, IMAGENET_STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
WEIGHTS = "timm/densenet121.ra_in1k"


def time_function(function, repeats=3):
    """Return the median seconds of `function` after one warm-up call, and its output."""
    output, seconds = function(), []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), output


def list_dicom_files(directory):
    return sorted(Path(directory).glob("*.dcm"))


def make_network_input(count, size):
    return np.random.default_rng(0).random((count, *size, 1), np.float32)


def compute_block_means(views):
    """Return 16×16 block means of `views`, which tolerate crop offsets of a few pixels."""
    return np.reshape(views, (len(views), SIZE[0] // 16, 16, SIZE[1] // 16, 16)).mean(axis=(2, 4))


def dispatch_job(namespace):
    """Handle argv NAME INPUT OUT. `run_NAME` returns seconds (None: time the process) and its output."""
    name, source, output_path = sys.argv[1:]
    seconds, output = namespace[f"run_{name}"](Path(source))
    Path(output_path).write_text(
        json.dumps({"seconds": seconds, "answer": np.asarray(output, float).ravel().tolist()})
    )
