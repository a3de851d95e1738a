"""Locating and downloading pretrained weights. There is no fallback to random weights."""

import hashlib
import logging
from pathlib import Path

from huggingface_hub import hf_hub_download

from mammo_tf.errors import InputError
from mammo_tf.log import logger
from mammo_tf.models.backbones import LESION_NETWORK, get_backbone

PINNED_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/densenet121.ra_in1k": "92007b6200e0b4a4fe68cb4e3947022a928aaaae",
    "timm/densenet121.tv_in1k": "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
}
"""The commit to download, per repository."""
PINNED_CHECKSUMS = {
    "onnxmodelzoo/bvlcalexnet-12": "6b0da9510f27f234ee96a85dc3809dd210150fdefad87f6850f9788513216945",
}
"""The SHA-256 of the weights file, for repositories whose commit is unknown.

The AlexNet checksum is from ONNX_HUB_MANIFEST.json of github.com/onnx/models.
"""


def find_weights(backbone: str, source: str) -> Path:
    """Return the path of the weights file of `backbone`, downloading it if necessary.

    `source` is `imagenet`, a path, or a repository on huggingface.co as OWNER/NAME or OWNER/NAME@REVISION.
    """
    spec = get_backbone(backbone)
    file_name = spec.weights_file
    source = spec.repository if source == "imagenet" else source
    path = Path(source).expanduser()
    if path.is_file():
        return path
    repository, _, requested_revision = source.partition("@")
    if repository.count("/") != 1 or path.is_absolute() or path.suffix == Path(file_name).suffix:
        raise InputError(
            f"network.weights is {source!r}, which is neither a file nor a repository OWNER/NAME."
        )
    revision = requested_revision or PINNED_REVISIONS.get(repository)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        path = Path(hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:  # the hub's errors and its HTTP library's share no base class
        advice = "To train from scratch instead, set network.weights=random and training.fine_tune=all."
        if backbone == LESION_NETWORK:
            advice = f"For the built-in model, run `mammo-tf builtin --weights PATH/{file_name}` once."
        raise InputError(
            f"The pretrained weights could not be downloaded ({type(error).__name__}). Fetch "
            f"https://huggingface.co/{repository}/resolve/{revision or 'main'}/{file_name} on a machine that "
            f"can reach it, copy it here, and train with --set network.weights=PATH/{file_name}. {advice}"
        ) from error
    if revision is None and repository in PINNED_CHECKSUMS:
        _verify_checksum(path, PINNED_CHECKSUMS[repository])
    elif revision is None:
        commit = path.parents[len(Path(file_name).parts) - 1].name  # the cache holds snapshots/COMMIT/FILE
        logger.warning(
            f"{repository} has no pinned revision. To pin it, set network.weights={repository}@{commit}"
        )
    return path


def _verify_checksum(path: Path, expected: str) -> None:
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, "sha256").hexdigest()
    if actual != expected:
        raise InputError(
            f"SHA-256 of {path} is {actual}, expected {expected}. To use that file anyway, give its path as "
            "network.weights."
        )
