"""Time each job against its peers, one process at a time on the same cores. `make bench` runs this.

Usage: python benchmarks/speed/compare.py DATA --peers PYTHON --old-peers PYTHON --release PYTHON
       [--only JOB ...]
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import inputs
import numpy as np

SCRIPT_DIRECTORY = Path(__file__).parent
# mini-MIAS's mark on mdb209, in the pixels of the enlarged film.
CLUSTER_CENTRE = np.array([647, 1024 - 503]) * 2096 / 1024


def check_auc(actual, reference, margin=0):
    return f"AUC {actual[0]:.3f} against {reference[0]:.3f}", actual[0] >= reference[0] - margin


def check_relative_error(tolerance, actual, reference):
    error = np.abs(actual - reference).max() / np.abs(reference).max()
    return f"differ by {error:.0e}", error <= tolerance


def check_correlation(actual, reference):
    """Check the correlation only, because the peers crop the breast less precisely."""
    correlation = np.corrcoef(actual, reference)[0, 1]
    return f"correlate by {correlation:.3f}", correlation > 0.9


def check_completeness(actual, reference):
    """Check only that each image has a prediction, because the two models differ."""
    return "different models", bool(np.allclose(actual, 1) and np.isfinite(reference).all())


def check_cluster_boxes(*boxes):
    sides = " and ".join(f"{max(box[2:] - box[:2]) / 10:.0f}" for box in boxes)
    return f"boxes of {sides} mm", all(
        (box[:2] < CLUSTER_CENTRE).all() and (box[2:] > CLUSTER_CENTRE).all() for box in boxes
    )


def make_dicom_writer(syntax):
    return functools.partial(inputs.write_digital_images, syntax=syntax)


TIMM, RELEASE = "training.timm_script", "0.1.0"
EXPORTS = {"networks.skimage_keras_export": 2, "networks.opencv_keras_export": 1}
READERS = {"reading.pydicom_skimage": 2, "reading.tensorflow_io": 2, "reading.dicomsdl_opencv": 1}
# Job name: input writer, output check, and target speedup over each peer.
JOBS = {
    "train mias": (inputs.write_mias_cohort, check_auc, {TIMM: 2, RELEASE: 2}),
    "train rsna": (inputs.write_rsna_cohort, check_auc, {TIMM: 2}),
    "predict 100": (
        functools.partial(inputs.write_rsna_cohort, count=100),
        check_completeness,
        {RELEASE: 2.4},
    ),
    "predict 1": (
        functools.partial(inputs.write_digital_images, count=1),
        check_completeness,
        {"import_tensorflow": 1 / 1.25},
    ),
    "step": (None, functools.partial(check_relative_error, 0.01), {"networks.pytorch_step": 1}),
    **{
        f"reading {syntax}": (make_dicom_writer(syntax), check_correlation, READERS)
        for syntax in inputs.SYNTAXES
    },
    "answer": (make_dicom_writer("uncompressed"), check_completeness, EXPORTS),
    "network": (None, functools.partial(check_relative_error, 1e-3), {"networks.openvino": 0.8}),
    "finder": (inputs.write_film, check_cluster_boxes, {"calcifications.skimage_recipe": 10}),
    "features": (
        inputs.write_crops,
        functools.partial(check_relative_error, 1e-6),
        {"calcifications.pyradiomics": 3},
    ),
    "feature_sets": (
        inputs.write_crops,
        functools.partial(check_auc, margin=0.02),
        {"calcifications.sklearn_search": 5},
    ),
}
# Short jobs run in interleaved rounds and report the median, because a shared machine's speed drifts.
ROUND_COUNT, LONG_JOBS = 3, ("train mias", "train rsna", "predict 100")
MODEL_JOBS = ("predict", "answer")
LEGACY_PEERS = ("tensorflow_io", "pyradiomics")


@functools.cache
def run_job(python, script, name, directory, _round):
    """Return seconds, the output and the largest process's peak GB; on failure, None, the error and 0."""
    with tempfile.TemporaryDirectory() as temporary, Path(temporary, "log").open("w+") as log:
        output_path, environment = Path(temporary, "out.json"), os.environ | {"MAMMO_TF_CACHE": temporary}
        start = time.perf_counter()
        # Use a small intermediate process, because a child's peak RSS starts at its parent's RSS.
        command = [
            sys.executable,
            SCRIPT_DIRECTORY / "peak_memory.py",
            python,
            SCRIPT_DIRECTORY / f"{script}.py",
            name,
            directory,
            output_path,
        ]
        process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=log)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            return None, (log.read().strip() or "it crashed").splitlines()[-1][:100], 0
        result = json.loads(output_path.read_text())
        return result["seconds"] or seconds, np.array(result["answer"]), float(process.stdout.split()[-1])


def run_interleaved(commands, rounds):
    """Run `commands` round-robin, and return each one's median-time result, or a failed one."""
    results = zip(
        *([run_job(*command, index) for command in commands] for index in range(rounds)), strict=True
    )
    ranked = [sorted(runs, key=lambda result: result[0] or 0) for runs in results]
    return [runs[rounds // 2] if runs[0][0] else runs[0] for runs in ranked]


def resolve_peer(peer, job, options):
    """Return the Python executable, script name and job name for `peer`."""
    if peer == RELEASE:
        return options.release, "mammo_tf_jobs", job
    if "." not in peer:
        return sys.executable, "mammo_tf_jobs", peer
    script, name = peer.split(".")
    return options.old_peers if name in LEGACY_PEERS else options.peers, f"peer_{script}", name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peers", required=True)
    parser.add_argument("--old-peers", required=True)
    parser.add_argument("--release", required=True, help="a Python that has release 0.1.0 installed")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="a job's name, or its first word")
    options, all_passed = parser.parse_args(), True
    print("| Job | Peer | Ours, s | Peer, s | Ratio | Target | Peak GB | Answers |\n" + "| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        directories = {None: Path(temporary)}
        for job, (write_input, check, peers) in JOBS.items():
            if options.only and not {job, job.split()[0]} & set(options.only):
                continue
            if write_input not in directories:
                write_input(options.data, directories.setdefault(write_input, Path(temporary, job)))
            kind, directory = job.split()[0], directories[write_input]
            commands = [(sys.executable, "mammo_tf_jobs", kind, directory)]
            commands += [(*resolve_peer(peer, kind, options), directory) for peer in peers]
            for python, script, name, _ in commands:
                if name in MODEL_JOBS:
                    run_job(python, script, "default_training", directory, 0)
            (our_time, our_output, our_peak), *peer_results = run_interleaved(
                commands, 1 if job in LONG_JOBS else ROUND_COUNT
            )
            for (peer, target), (peer_time, output, peak) in zip(peers.items(), peer_results, strict=True):
                name = peer if peer == RELEASE else peer.split(".")[-1]
                if our_time is None or peer_time is None:
                    cells, passed = (
                        [*[""] * 5, f"failed: {output if our_time else our_output}"],
                        our_time is not None,
                    )
                else:
                    summary, passed = check(our_output, output)
                    cells = [f"{our_time:.3g}", f"{peer_time:.3g}", f"{peer_time / our_time:.2f}×"]
                    cells += [
                        f"{target}×{', missed' * (peer_time / our_time < target)}",
                        f"{our_peak:.1f}, {peak:.1f}",
                    ]
                    cells.append(summary + ": FAILS THE CHECK" * (not passed))
                all_passed &= bool(passed)
                print(f"| {' | '.join([job, name, *cells])} |", flush=True)
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
