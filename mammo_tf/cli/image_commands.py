"""Commands that process images without a trained model."""

import sys
from pathlib import Path

from mammo_tf.cli.summary import report_failures
from mammo_tf.files import print_csv
from mammo_tf.log import logger
from mammo_tf.transforms.model_input import ASSUMED_CROP_MM, ASSUMED_IMAGE_MM
from mammo_tf.workflows.image_processing import ImageSource, extract_features, locate_clusters, write_previews


def _report_problems(images: ImageSource, assumed_mm: float) -> int:
    if images.missing_spacing_count:
        logger.warning(
            f"The pixel spacing of {images.missing_spacing_count} of {len(images.files)} images was "
            f"estimated, by taking the long side as {assumed_mm:g} mm. Give --pixel-spacing if you know it."
        )
    return report_failures(images.failures)


def run_preview(paths: list[Path], out: Path) -> int:
    """Run the `preview` command."""
    for path in write_previews(images := ImageSource(paths), out):
        print(path)
    return report_failures(images.failures)


def run_locate(paths: list[Path], top: int, pictures: Path | None, pixel_spacing_mm: float | None) -> int:
    """Run the `locate` command."""
    rows = locate_clusters(images := ImageSource(paths, pixel_spacing_mm), top, pictures)
    print_csv(sys.stdout, ["image", "rank", "x0", "y0", "x1", "y1", "score"], rows)
    return _report_problems(images, ASSUMED_IMAGE_MM)


def run_features(paths: list[Path], pixel_spacing_mm: float | None) -> int:
    """Run the `features` command."""
    from mammo_tf.features.handcrafted import get_feature_names

    images = ImageSource(paths, pixel_spacing_mm)
    print_csv(sys.stdout, ["image", *get_feature_names()], extract_features(images))
    return _report_problems(images, ASSUMED_CROP_MM)
