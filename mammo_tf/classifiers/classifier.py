"""The Classifier interface: one immutable object that evaluation and the export both call."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import ConfigDict, TypeAdapter
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from mammo_tf.classifiers.migration import migrate_fields
from mammo_tf.cohort.cases import Indices
from mammo_tf.data.cache import Arrays
from mammo_tf.data.dataset import Dataset
from mammo_tf.data.embeddings import embeddings
from mammo_tf.data.feature_cache import create_samples
from mammo_tf.errors import InputError
from mammo_tf.files import write_json
from mammo_tf.framework import tf
from mammo_tf.models.embedder import Embedder, Embedding
from mammo_tf.progress import track_progress
from mammo_tf.training.initial_weights import Weights
from mammo_tf.transforms.model_input import ModelInput, to_network_input

Outputs = dict[str, tf.Tensor]
CLASSIFIER_FORMAT = 2
NOT_SAVED = {"saved": False}
"""Metadata for a field that only the fitting stage needs. It must have a default."""
_FIELDS_FILE, _ARRAYS_FILE = "classifier.json", "arrays.safetensors"


class Variant(NamedTuple):
    """Results of one candidate classifier in a fit that compares several and exports one."""

    probabilities: list[list[float]]
    thresholds: dict[str, float]
    inner_aucs: list[float]


@dataclass(frozen=True, eq=False)
class Classifier(ABC):
    """A fitted model that maps model inputs to named outputs.

    A subclass is a frozen dataclass whose fields are numbers, strings, NumPy arrays, and tuples, mappings
    and frozen dataclasses of those. `save` and `load` serialize these fields automatically.
    """

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    embedder: Embedder
    thresholds: Mapping[str, float]
    """Decision threshold per level; empty with more than two classes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "thresholds", MappingProxyType(dict(self.thresholds)))
        arrays: Arrays = {}
        _encode_value(self, arrays)
        for array in arrays.values():
            array.flags.writeable = False

    @abstractmethod
    def classify(self, inputs: ModelInput, embedding: Embedding) -> Outputs:
        """Compute the outputs for a batch, using only stock TensorFlow ops.

        Args:
            inputs: The preprocessed images.
            embedding: The output of `embedder` for `inputs`.

        Returns:
            `probabilities` [N, classes], and optionally the outputs of `decode_findings`.
        """

    def __call__(self, inputs: ModelInput, embedding: Embedding | None = None) -> Outputs:
        """Classify `inputs`. Evaluation passes a cached `embedding`; the export computes it."""
        return self.classify(inputs, embedding or self.embedder(to_network_input(inputs.pixels)))

    def predict(self, dataset: Dataset, rows: Indices) -> Arrays:
        """Return the outputs for `rows` of `dataset`, with a batch size of 1 as in the export."""
        traced_call = tf.function(self.__call__, autograph=False)
        entries = embeddings(dataset, self.embedder).stream_features(create_samples(rows))
        entries = track_progress(entries, "Scoring", len(rows), keep_bar=False)
        outputs = [
            traced_call(dataset.get_model_input(row), {name: value[None] for name, value in entry.items()})
            for entry, row in zip(entries, rows.tolist(), strict=True)
        ]
        return {name: np.concatenate([output[name] for output in outputs]) for name in (outputs or [{}])[0]}

    def predict_variants(self, dataset: Dataset, rows: Indices) -> dict[str, Variant]:
        """Return the results on `rows` for each compared feature set, the baseline first."""
        return {}

    def get_card_entries(self) -> dict[str, Any]:
        """Return this classifier's entries for the model card."""
        return {"probabilities_when_not_found": None, "feature_set": "cnn"}

    def get_trained_weights(self) -> Weights:
        """Return the weights of the trained layers, for warm-starting a later run."""
        return {}

    def save(self, output_directory: Path) -> None:
        """Create `output_directory` and write the fields to it as JSON and safetensors."""
        output_directory.mkdir()
        arrays: Arrays = {}
        document = {"format": CLASSIFIER_FORMAT, "fields": _encode_value(self, arrays)}
        write_json(output_directory / _FIELDS_FILE, document)
        contiguous_arrays = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        save_file(contiguous_arrays, output_directory / _ARRAYS_FILE)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load a classifier from `directory`, which `save` wrote.

        Raises:
            InputError: If the files are missing, corrupt or in a newer format.
        """
        try:
            arrays = load_file(directory / _ARRAYS_FILE)
            document = json.loads(
                (directory / _FIELDS_FILE).read_bytes(),
                object_hook=lambda json_object: arrays.get(json_object.get("array", ""), json_object),
            )
            if document["format"] > CLASSIFIER_FORMAT:
                raise InputError(f"{directory} was saved by a newer mammo-tf. Upgrade to use it.")
            return TypeAdapter(cls).validate_python(migrate_fields(document["fields"], document["format"]))
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(
                f"Cannot load the classifier in {directory}: missing or corrupt files."
            ) from error


def _encode_value(value: Any, arrays: Arrays) -> Any:
    """Convert `value` to JSON data, moving each array into `arrays` and leaving its key."""
    if isinstance(value, np.ndarray):
        arrays[key := str(len(arrays))] = value
        return {"array": key}
    if dataclasses.is_dataclass(value):
        field_names = (field.name for field in dataclasses.fields(value) if field.metadata != NOT_SAVED)
        return {name: _encode_value(getattr(value, name), arrays) for name in field_names}
    if isinstance(value, Mapping):
        return {name: _encode_value(item, arrays) for name, item in value.items()}
    return [_encode_value(item, arrays) for item in value] if isinstance(value, tuple | list) else value
