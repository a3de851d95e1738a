"""Compare the built-in model with models trained on small rsna-screening subsets, on one held-out set.

Usage: python benchmarks/cohort_size.py DATA [PATIENT_COUNT ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from mammo_tf.classifiers.builtin import BuiltinClassifier
from mammo_tf.classifiers.estimator import FitContext
from mammo_tf.classifiers.registry import create_estimator
from mammo_tf.cohort.splits import draw_split
from mammo_tf.data.cache import Cache
from mammo_tf.evaluation.levels import aggregate_by_level
from mammo_tf.evaluation.metrics import compute_auc
from mammo_tf.training.initial_weights import InitialWeights
from mammo_tf.workflows.planning import build_plan, resolve_options
from mammo_tf.workflows.training_stages import prepare_dataset

SAMPLE_COUNT = 3


def main(data, sizes):
    settings, _ = resolve_options({})
    plan, estimator = build_plan(data / "rsna-screening", {}, settings), create_estimator(settings)
    dataset = prepare_dataset(plan, plan.cohort, estimator, Cache())
    labels, split = dataset.labels, draw_split(dataset.labels, 0.5, 0)
    context = FitContext(InitialWeights(settings), Path(tempfile.gettempdir(), "unused"), lambda *_: None)

    def format_breast_auc(classifier):
        breasts = aggregate_by_level(
            labels[split.test], classifier.predict(dataset, split.test)["probabilities"]
        )["breast"]
        return f"{compute_auc(breasts.targets, breasts.probabilities):.3f}"

    print("built-in model", format_breast_auc(BuiltinClassifier.load_pretrained()), flush=True)
    patient_count = len(np.unique(labels.patients[split.train]))
    for size in sizes:
        samples = (
            draw_split(labels[split.train], size / patient_count, seed).test for seed in range(SAMPLE_COUNT)
        )
        aucs = [format_breast_auc(estimator.fit(dataset, split.train[rows], context)) for rows in samples]
        print(f"{size} women", *aucs, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(size) for size in sys.argv[2:]] or [50, 150])
