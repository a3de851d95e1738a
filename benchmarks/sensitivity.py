"""Measure the sensitivity that `--sensitivity 0.9` reaches on held-out patients, over several seeds.

Usage: python benchmarks/sensitivity.py DATA OUT [SEEDS]
DATA is one labelled directory. Finished runs in OUT are not repeated.
"""

import sys
from pathlib import Path

import numpy as np

import mammo_tf
from mammo_tf.evaluation.levels import LEVELS


def main(data, output_directory, seed_count=5):
    runs = [
        mammo_tf.train_model(
            data,
            sensitivity=0.9,
            seed=seed,
            out=Path(output_directory, str(seed)),
            export=Path(output_directory, f"{seed}-model"),
        )
        for seed in range(int(seed_count))
    ]
    for level in filter(runs[0].metrics.__contains__, LEVELS):
        for metric in ("sensitivity", "specificity"):
            values = [run.metrics[level][metric]["value"] for run in runs]
            print(f"{metric} by {level}: mean {np.mean(values):.3f} of {np.round(values, 3).tolist()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
