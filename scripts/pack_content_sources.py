"""Pack downscaled copies of the real training images of train_content_check.py into one ZIP file.

Usage: python scripts/pack_content_sources.py DATA SOURCES_FILE
DATA contains the CC BY data sets named below. No patient of a CBIS-DDSM test split is used.
"""

import argparse
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from mammo_tf import read_mammogram
from mammo_tf.files import read_csv
from mammo_tf.framework import tf
from mammo_tf.progress import track_progress
from mammo_tf.transforms import breast

# Data set: side of the stored square, in pixels.
WHOLE_IMAGE_SIDES = {"cbis-mass-800": 320, "cesm-cancers": 448, "dmid-1024": 512}
CROP_SIDES = {"cbis-mass-crops": 96, "cbis-calc-crops": 112}


@tf.function(input_signature=[tf.TensorSpec([None, None], tf.uint16)], autograph=False)
def segment_breast(pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the breast mask of `pixels`, and whether the chest wall is on the right."""
    mask = breast.find_breast(breast.make_thumbnail(pixels)).mask
    return mask, breast.is_chest_wall_on_right(mask)


def write_image(archive: zipfile.ZipFile, name: str, values: np.ndarray, side: int) -> None:
    """Store `values` as an 8-bit square image, in the format that the suffix of `name` selects."""
    scaled = np.ascontiguousarray(values / values.max() * 255, np.float32)
    reduced = np.asarray(Image.fromarray(scaled).resize((side, side), Image.BOX))
    with archive.open(name, "w") as file:
        image_format = "JPEG" if name.endswith(".jpg") else "PNG"
        Image.fromarray(np.uint8(reduced.round())).save(file, image_format, quality=93, optimize=True)


def pack_sources(data_directory: Path, archive: zipfile.ZipFile) -> None:
    """Write SET/N.jpg for each image. Whole images get a mask, SET/N.png, and the chest wall on the left."""
    sides = WHOLE_IMAGE_SIDES | CROP_SIDES
    sheets = {name: read_csv(data_directory / name / "labels.csv") for name in sides}
    test_patients = {
        row["patient_id"] for rows in sheets.values() for row in rows if row.get("split") == "test"
    }
    for name, side in sides.items():
        rows = [row for row in sheets[name] if row["patient_id"] not in test_patients]
        for index, row in track_progress(enumerate(rows), name, len(rows)):
            pixels = read_mammogram(data_directory / name / row["image"]).pixels
            if name in WHOLE_IMAGE_SIDES:
                mask, is_on_right = (output.numpy() for output in segment_breast(pixels))
                if is_on_right:
                    pixels, mask = pixels[:, ::-1], mask[:, ::-1]
                write_image(archive, f"{name}/{index}.png", mask, len(mask))
            write_image(archive, f"{name}/{index}.jpg", pixels, side)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sources_file", type=Path)
    options = parser.parse_args()
    with zipfile.ZipFile(options.sources_file, "w") as archive:
        pack_sources(options.data, archive)


if __name__ == "__main__":
    main()
