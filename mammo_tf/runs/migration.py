"""Readers for the files of a run directory, which fill in what earlier releases did not store."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from mammo_tf.cohort.cases import Indices, Labels
from mammo_tf.config.pipeline_files import read_defaults
from mammo_tf.labels.classes import Classes
from mammo_tf.models.backbones import LESION_NETWORK
from mammo_tf.reading.perceptual_hash import HASH_LENGTH


def read_json(path: Path) -> dict[str, Any]:
    """Parse the JSON object at `path`, with a default for each missing key. Raise ValueError if damaged."""
    if not isinstance(content := json.loads(path.read_bytes()), dict):
        raise ValueError(f"{path} holds no JSON object.")
    defaults: dict[str, Any] = {}
    if path.name == "run.json":
        defaults = {"cautions": [], "notes": [], "inverted": 0, "implants": 0}
    elif path.name == "trained_on.json":
        defaults = {"backbones": [LESION_NETWORK] if content.get("pretrained") else [], "incomplete": False}
    elif path.name == "metrics.json" and "image" in content:
        defaults["screening_prevalence"] = read_defaults()["evaluation.prevalence"]
        defaults["constant_prediction"] = bool(np.any(content["image"]["confusion"], axis=0).sum() == 1)
    return defaults | content


def read_hashes(path: Path) -> frozenset[bytes]:
    """Read trained_on.npy, if it exists. A hash of only a grid is zero-padded, which means no keypoints."""
    return frozenset(bytes(row).ljust(HASH_LENGTH, b"\0") for row in (np.load(path) if path.exists() else ()))


def read_grouping(path: Path, classes: Classes, targets: Indices, patients: Indices) -> dict[str, Any]:
    """Read grouping.npz. Without it, as in 0.1.0, each of `patients` has one exam of unknown sides."""
    defaults = {"view_rule": "mean"}
    if not path.exists():
        sides = np.full(len(targets), "")
        return defaults | vars(Labels.from_complete_exams(classes, targets, patients, sides))
    with np.load(path) as archive:
        return defaults | dict(archive)
