"""Check that every feature set scores at chance level when labels are permuted between patients.

Usage: python benchmarks/shuffled.py DATA/cbis-mass-crops
"""

import csv
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import mammo_tf
from mammo_tf.files import read_csv

SHUFFLE_COUNT = 5


def write_shuffled_sheet(sheet, output_path, seed):
    """Permute the labels of `sheet` by patient, so that leakage between a patient's images is detectable."""
    rows = read_csv(sheet)
    labels = {row["patient_id"]: row["label"] for row in rows}
    shuffled_labels = dict(
        zip(labels, np.random.default_rng(seed).permutation(list(labels.values())), strict=True)
    )
    with output_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": shuffled_labels[row["patient_id"]]} for row in rows)
    return output_path


def main():
    data, aucs = Path(sys.argv[1]), defaultdict(list)
    for seed in range(SHUFFLE_COUNT):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            sheet = write_shuffled_sheet(data / "labels.csv", directory / "labels.csv", seed)
            paths = {"labels": sheet, "out": directory / "run", "export": directory / "model"}
            run = mammo_tf.train_model(data, pipeline="calcification", crops=True, **paths)
            for row in read_csv(run.folder / "feature_sets.csv"):
                aucs[row["feature_set"]].append(float(row["auc"]))
    for name, values in aucs.items():
        print(f"{name:40} mean {np.mean(values):.3f}, from {min(values):.3f} to {max(values):.3f}")
    sys.exit(not all(0.45 <= np.mean(values) <= 0.55 for values in aucs.values()))


if __name__ == "__main__":
    main()
