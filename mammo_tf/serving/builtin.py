"""Export of the built-in model, which is created on first use and cached."""

import functools
import re
import shutil
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from mammo_tf.data.cache import Cache, hash_code
from mammo_tf.errors import InputError
from mammo_tf.files import OWNER_ONLY_MODE, AnyPath, remove_temporary_files, write_atomically, write_json
from mammo_tf.labels.classes import Classes
from mammo_tf.log import logger
from mammo_tf.progress import show_spinner
from mammo_tf.serving import versions

BUILTIN = "builtin"
CLASSES = Classes(("normal", "suspicious"), ordered=True)
_MAX_CACHED_RELEASES = 3


def resolve_model_directory(model: AnyPath) -> Path:
    """Resolve `--model` to a directory. "builtin" is the built-in model, unless an export has that name."""
    directory = Path(model)
    is_export = (directory / versions.GRAPH_FILE).is_file() or versions.list_versions(directory)
    return get_builtin_export() if directory == Path(BUILTIN) and not is_export else directory


def find_model(model: AnyPath) -> Path:
    """Return the version directory for the `--model` value `model`."""
    return versions.find_version(resolve_model_directory(model))


def get_builtin_export(weights: str = "imagenet") -> Path:
    """Return the built-in model's export directory. `weights` may be a local copy of the hub's file."""
    cache_directory = Cache.get_root_directory() / BUILTIN
    release = cache_directory / hash_code("mammo_tf")
    if not release.exists():
        cache_directory.mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
        with FileLock(cache_directory / ".lock"):
            if not release.exists():
                _remove_old_releases(cache_directory)
                logger.info("Preparing the built-in model. That happens once, and takes about half a minute.")
                with write_atomically(release) as temporary_path, show_spinner("Exporting"):
                    _export_builtin(temporary_path / BUILTIN / "1", weights)
    return release / BUILTIN


def publish_builtin(export_directory: Path, weights: str) -> Path:
    """Publish the built-in model as the next version in `export_directory`, and return its path."""
    cards = map(versions.read_card, versions.list_versions(export_directory).values())
    if any(BUILTIN not in card or versions.SITE_CALIBRATION in card for card in cards):
        raise InputError(
            f"{export_directory} holds another model, which a server would stop using. Choose another "
            "--export."
        )
    return versions.publish_version(versions.find_version(get_builtin_export(weights)), export_directory)


def _remove_old_releases(cache_directory: Path) -> None:
    """Delete all but the most recent releases, which another installation may still be serving."""
    remove_temporary_files(cache_directory)
    releases = (path for path in cache_directory.iterdir() if re.fullmatch("[0-9a-f]{64}", path.name))
    newest_first = sorted(releases, key=lambda path: path.stat().st_mtime, reverse=True)
    for path in newest_first[_MAX_CACHED_RELEASES - 1 :]:
        shutil.rmtree(path)


def _export_builtin(directory: Path, weights: str) -> None:
    from mammo_tf.classifiers.builtin import PREPROCESSING, BuiltinClassifier
    from mammo_tf.data.preprocessing import preprocess
    from mammo_tf.serving.export import save_model

    classifier = BuiltinClassifier.load_pretrained(weights)
    save_model(
        directory,
        preprocess=functools.partial(preprocess, PREPROCESSING),
        classifier=classifier,
        classes=CLASSES,
        view=PREPROCESSING.view,
        novelty=None,
        digest=hash_code("mammo_tf"),
        calibrated=False,
    )
    card = versions.build_base_card(CLASSES, classifier.thresholds, takes_crops=False) | {
        BUILTIN: f"mammo-tf {version('mammo-tf')}, build {hash_code('mammo_tf')[:12]}",
        "pretrained_on_mammograms": True,
        "calibration": "Not calibrated for any site. Its scores are no probabilities of cancer.",
        "method": (
            "The built-in model cuts out the breast, resizes it to 512×320 pixels, and scores it by its most "
            "suspicious places: from a ResNet18 that was trained on CBIS-DDSM and CDD-CESM to find masses, "
            "and from a detector of calcification clusters."
        ),
        "credits": (
            "Trained on CBIS-DDSM (Lee et al. 2017) and CDD-CESM (Khaled et al. 2022), both CC BY from "
            "The Cancer Imaging Archive, starting from timm's resnet18.a1_in1k (Apache-2.0)."
        ),
    }
    write_json(directory / versions.CARD_FILE, card)
