"""Measure the content check's false rejections of mammograms and false acceptances of other images.

Usage: python benchmarks/content_check.py DATA [--pictures DIRECTORY ...] [--only-pictures]
Each mammogram is checked unmodified, and cropped to the breast. Every error is printed with its file name.
Each DIRECTORY contains PNG or JPEG files that are not mammograms, and is reported on a separate line.
To compare networks, run this file again with PYTHONPATH set to a checkout of the other commit.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import skimage
from PIL import Image
from sklearn.datasets import load_sample_images

from mammo_tf import read_mammogram
from mammo_tf.files import read_csv
from mammo_tf.framework import tf
from mammo_tf.transforms import content
from mammo_tf.transforms import morphology as m

WHOLE_IMAGE_SETS = ("rsna-screening", "mias", "cbis-mass-800", "cesm-cancers", "dmid-1024")
SAMPLE_SETS = ("digital-16bit", "cbis-calc-16bit", "dicom")
PHOTOGRAPHS = (
    "astronaut.png brick.png camera.png cell.png chelsea.png clock_motion.png coffee.png coins.png grass.png "
    "gravel.png horse.png hubble_deep_field.jpg ihc.png logo.png microaneurysms.png moon.png "
    "motorcycle_left.png page.png phantom.png retina.jpg rocket.jpg text.png"
)


@tf.function(input_signature=[tf.TensorSpec([None, None], tf.uint16)], autograph=False)
def _check_content(pixels):
    image = content.check_image(pixels)
    mask = image.breast.mask
    box = m.scale_box(m.get_bounding_box(mask), m.get_size(mask), m.get_size(image.pixels)) + image.offset
    return image.content.verdict, image.content.inverted, image.content.implant, box


def check_content(pixels):
    """Return the verdict, the inversion flag, the implant flag and the breast box of `pixels`."""
    verdict, *outputs = (array.numpy() for array in _check_content(pixels))
    return content.VERDICTS[verdict], *outputs


def has_white_background(pixels):
    """Return the rsna-screening ground truth for inversion: a white left or right edge, and no black one."""
    edges = np.median(pixels[:, [2, -3]], axis=0)
    return edges.max() > 58000 and edges.min() > 1100  # JPEG lifts a black edge to 4 of 255


def evaluate_mammogram(path):
    pixels = read_mammogram(path).pixels
    expected_inverted = path.parts[-3] == "rsna-screening" and has_white_background(pixels)
    verdict, inverted, implant, (x0, y0, x1, y1) = check_content(pixels)
    results = {"whole": (verdict, inverted), "cropped": check_content(pixels[y0:y1, x0:x1])[:2]}
    errors = {
        variant: verdict if verdict != "mammogram" else "wrong polarity"
        for variant, (verdict, inverted) in results.items()
        if verdict != "mammogram" or inverted != expected_inverted
    }
    return errors, bool(inverted), bool(implant)


def make_damaged_copies(pixels):
    """Return corrupted copies of the mammogram `pixels`, all of which must be rejected."""
    x0, y0, x1, y1 = check_content(pixels)[3]
    tissue = pixels[y0:y1, x0:x1]
    tissue = tissue[tissue > 0.1 * tissue.max()]
    lower_half = np.arange(len(pixels))[:, None] > (y0 + y1) / 2
    return {
        "turned": np.rot90(pixels),
        "saturated": np.minimum(pixels, int(np.quantile(tissue, 0.15))),
        "too dark": np.maximum(pixels, int(np.quantile(tissue, 0.95))),
        "lower half grey": np.where(lower_half, np.uint16(pixels.max() // 2), pixels),
        "lower half black": np.where(lower_half, np.uint16(0), pixels),
    }


def generate_variants(image: Image.Image) -> Iterator[np.ndarray]:
    """Yield `image` in greyscale: unmodified, inverted, rotated, and as four quadrants."""
    grey = np.asarray(image.convert("L"), np.uint16)
    yield from (grey, 255 - grey, np.rot90(grey))
    yield from (array for half in np.array_split(grey, 2) for array in np.array_split(half, 2, 1))


def generate_photographs():
    directory = Path(skimage.data_dir)
    images = [Image.open(directory / name) for name in PHOTOGRAPHS.split()]
    for image in [*images, *map(Image.fromarray, load_sample_images().images)]:
        yield from generate_variants(image)


def report_directory(directory: Path) -> None:
    """Print the count and names of the accepted images in `directory`."""
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".png", ".jpg", ".jpeg"))
    accepted = [
        path.name
        for path in paths
        if check_content(np.asarray(Image.open(path).convert("L"), np.uint16))[0] == "mammogram"
    ]
    print(f"{directory}: {len(accepted)} of {len(paths)} accepted: {accepted}", flush=True)


def report_verdicts(name, images):
    verdicts = Counter(check_content(pixels)[0] for pixels in images)
    print(f"{name}: {verdicts['mammogram']} of {verdicts.total()} accepted; {dict(verdicts)}", flush=True)


def report_data_sets(data: Path) -> None:
    sets = {
        name: sorted((data / name / "images").iterdir())
        for name in WHOLE_IMAGE_SETS
        if (data / name).exists()
    }
    sets["samples"] = [path for name in SAMPLE_SETS for path in sorted((data / "samples" / name).iterdir())]
    rows = read_csv(data / "rsna-screening/labels.csv")
    labelled = {Path(row["image"]).name for row in rows if row["implant"] == "1"}
    for name, paths in sets.items():
        with ThreadPoolExecutor(2) as pool:
            errors, inverted, implants = zip(*pool.map(evaluate_mammogram, paths), strict=True)
        detected = {path.name for path, implant in zip(paths, implants, strict=True) if implant}
        print(
            f"{name}: {len(paths)} images, {sum(inverted)} inverted; mistakes "
            f"{dict(Counter(variant for image_errors in errors for variant in image_errors))}; "
            f"{len(detected)} implants, "
            f"of which {len(detected & labelled)} are stated: {sorted(detected - labelled)}"
        )
        for path, image_errors in zip(paths, errors, strict=True):
            if image_errors:
                print(f"  {path.name}: {image_errors}", flush=True)
    for name, pattern in (("cbis-mass-crops", "images/Mass-Test*"), ("cbis-calc-patches", "*/*.png")):
        report_verdicts(name, (read_mammogram(path).pixels for path in sorted((data / name).glob(pattern))))
    upright = (read_mammogram(path).pixels for path in (*sets["mias"][::6], *sets["rsna-screening"][::20]))
    copies = [make_damaged_copies(pixels) for pixels in upright if not has_white_background(pixels)]
    for kind in copies[0]:
        report_verdicts(kind, (variants[kind] for variants in copies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pictures", type=Path, nargs="+", default=[], metavar="DIRECTORY")
    parser.add_argument("--only-pictures", action="store_true", help="skip the data sets in DATA")
    options = parser.parse_args()
    report_verdicts("photographs and other pictures", generate_photographs())
    for directory in options.pictures:
        report_directory(directory)
    if not options.only_pictures:
        report_data_sets(options.data)


if __name__ == "__main__":
    main()
