"""Calibrate a model for 90% specificity on half of the rsna-screening patients, and evaluate on the rest.

Usage: python benchmarks/calibration.py DATA MODEL OUT
"""

import random
import sys
from pathlib import Path

from processes import measure_command

from mammo_tf.files import read_csv, write_csv


def main(data, model, output_directory):
    source = data / "rsna-screening"
    rows = read_csv(source / "labels.csv")
    patients = sorted({row["patient_id"] for row in rows})
    calibration_patients = set(random.Random(0).sample(patients, len(patients) // 2))
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, is_calibration in (("first", True), ("second", False)):
        subset = [
            [*row.values()] for row in rows if (row["patient_id"] in calibration_patients) == is_calibration
        ]
        write_csv(output_directory / f"{name}.csv", list(rows[0]), subset)
    cohort = [source, "--new-patients", "--classes", "normal=normal", "abnormal=cancer", "--labels"]
    calibrate_flags = [
        "--model",
        model,
        "--export",
        output_directory / "model",
        "--specificity=0.9",
        "--out",
        output_directory / "calibrated",
    ]
    evaluate_flags = ["--model", output_directory / "model", "--out", output_directory / "measured"]
    for command, subset, options in (
        ("calibrate", "first", calibrate_flags),
        ("evaluate", "second", evaluate_flags),
    ):
        seconds, gigabytes = measure_command(
            command, *cohort, output_directory / f"{subset}.csv", *options, stdout=None
        )
        print(f"{command}: {seconds:.0f} s, {gigabytes:.1f} GB", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
