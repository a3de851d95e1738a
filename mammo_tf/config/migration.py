"""Migration of pipeline files from format 1, which is the default for a file without `format`."""

from collections.abc import Mapping
from typing import Any

from mammo_tf.models.backbones import AUTO_BACKBONE, IMAGENET_BACKBONE


def migrate_pipeline(
    file_format: int, file_values: Mapping[str, Any], base_values: dict[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """Return the base values that a file of `file_format` assumes, and its keys that may have no effect.

    Format 1 ignores a setting without effect, which format 2 rejects. Its `network` table refers to
    DenseNet121 unless it names another backbone.
    """
    if file_format > 1:
        return base_values, set()
    has_network_table = any(key.startswith("network.") for key in file_values)
    if has_network_table and base_values["network.backbone"] == AUTO_BACKBONE:
        base_values = base_values | {"network.backbone": IMAGENET_BACKBONE}
    return base_values, set(file_values)
