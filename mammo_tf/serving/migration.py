"""Support for exports of earlier releases, which lack signatures, outputs and model card entries.

Callers use `run_signature` and `migrate_card`, and may then assume a current export.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mammo_tf.errors import ImageError
from mammo_tf.reading.mammogram import CONTENT_ERRORS
from mammo_tf.serving import protocol
from mammo_tf.serving.protocol import Model, Outputs


def migrate_card(card: dict[str, Any]) -> dict[str, Any]:
    """Return the model `card` with the entries that commit bb4aaaa did not write."""
    return card | {"pretrained_on_mammograms": card.get("pretrained_on_mammograms", False)}


def migrate_outputs(outputs: Outputs) -> Outputs:
    """Return `outputs`, a batch of one, with defaults for the metadata outputs that it lacks."""
    is_calibrated = outputs.get("calibrated", [True])[0]
    defaults = {
        "calibrated": True,
        "uses_thresholds": outputs["classes"].shape[1] == 2,
        "model_digest": b"",
        "view_rule": b"mean" if is_calibrated else b"maximum",  # fitted thresholds were fitted to means
    }
    return {name: np.array([value]) for name, value in defaults.items()} | outputs


def run_signature(model: Model, signature: str, inputs: Mapping[str, Any]) -> Outputs:
    """Call `signature` on a batch of one. The metadata and display signatures are emulated if missing."""
    if signature in model.signatures:
        outputs = model.run(signature, inputs)
    elif signature == protocol.METADATA_SIGNATURE:
        outputs = _score_phantom(model)
        outputs |= {flag: np.array([name in outputs]) for flag, name in protocol.CAPABILITY_OUTPUTS.items()}
    else:
        has_heatmaps = protocol.HEATMAP_SIGNATURE in model.signatures
        outputs = model.run(protocol.HEATMAP_SIGNATURE if has_heatmaps else "raw", inputs)
        outputs |= _compute_display_outputs(inputs)
    return migrate_outputs(outputs)


def _score_phantom(model: Model) -> Outputs:
    """Return the outputs for a phantom. They include the metadata, and identify a model without a digest."""
    from mammo_tf.phantoms.breast import crop_tissue, make_phantom

    phantom = make_phantom(0, rows=256)
    try:
        return model.run("raw", protocol.build_raw_inputs(phantom.pixels, 0))
    except ImageError as error:
        if str(error) != CONTENT_ERRORS["whole"]:
            raise
    return model.run("raw", protocol.build_raw_inputs(crop_tissue(phantom), 0))


def _compute_display_outputs(inputs: Mapping[str, Any]) -> Outputs:
    from mammo_tf.serving.display import compute_display_outputs  # imports TensorFlow, also in a client

    pixels = np.frombuffer(inputs["pixels"][0], "<u2").reshape(inputs["shape"][0])
    return {name: np.asarray(value)[None] for name, value in compute_display_outputs(pixels).items()}
