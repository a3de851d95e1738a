"""Protocol constants and conversions shared by the client, the server and the export."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Outputs = dict[str, NDArray[Any]]

MAX_REQUEST_BYTES = 256 * 2**20
DEFAULT_MODEL_NAME = "mammo"
# The protocol has no call that lists models, so `serve` returns its model name in NOT_FOUND metadata.
SERVED_NAME_KEY = "mammo-tf-model-bin"
HEATMAP_SIGNATURE, DISPLAY_SIGNATURE, METADATA_SIGNATURE = "heatmap_raw", "display_raw", "metadata"
# Only its length is used. With batching enabled, TensorFlow Serving rejects a request without inputs.
METADATA_INPUTS = {"batch": np.zeros(1, np.float32)}
CAPABILITY_OUTPUTS = {"has_findings": "finding_scores", "has_region": "spacing_mm"}
"""Each flag of the metadata signature, and the output of the other signatures whose presence it states."""


class Model(ABC):
    """One version of an export, in process or on a server."""

    name: str
    version: int | None
    signatures: Collection[str]

    @abstractmethod
    def run(self, signature: str, inputs: Mapping[str, Any]) -> Outputs:
        """Call `signature` with `inputs`. Raise an ImageError if the model rejects them. Thread-safe."""

    def get_latest_version(self) -> Self:
        """Return the model pinned to its latest version. Only a server's version can change."""
        return self

    def cancel(self) -> None:  # noqa: B027
        """Cancel the in-flight requests, so that a stalled server cannot block shutdown."""


def build_raw_inputs(pixels: NDArray[np.uint16], spacing_mm: float | None) -> dict[str, Any]:
    """Return the inputs of the `raw` signature for one image."""
    return {
        "pixels": [pixels.astype("<u2", copy=False).tobytes()],
        "shape": np.array([pixels.shape], np.int32),
        "pixel_spacing_mm": np.array([spacing_mm or 0], np.float32),
    }


def to_array(values: Any) -> NDArray[Any]:
    """Convert `values` to an array. Bytes use dtype object, as NumPy byte strings drop trailing zeros."""
    return np.array(values, object) if isinstance(values, list) else np.asarray(values)


def parse_rejection_reason(message: str) -> str:
    """Extract the validation error from the TensorFlow error `message`, without graph node names."""
    if match := re.search(r"assertion failed: \[(.*?)\]", message):
        return match[1]
    if "PNG" in message:
        return "the PNG is damaged"
    return message.strip().partition("\n")[0]
