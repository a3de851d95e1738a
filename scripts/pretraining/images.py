"""The lesion network's CC BY training images, as model inputs with lesion annotations."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.measure import label, regionprops

from mammo_tf.cohort.annotations import read_mask
from mammo_tf.files import read_csv
from mammo_tf.framework import tf
from mammo_tf.progress import track_progress
from mammo_tf.reading.geometry import InputGeometry
from mammo_tf.reading.perceptual_hash import compute_perceptual_hash
from mammo_tf.reading.reader import read_mammogram
from mammo_tf.transforms.content import check_image
from mammo_tf.transforms.model_input import make_breast_input

SIZE = (512, 320)
VALIDATION_PERCENT = 15
# The BI-RADS grade softens the biopsy label, which is not always visible in the image.
MALIGNANCY_BY_BIRADS = {"2": 0.0, "3": 0.1, "4": 0.5, "5": 1.0}


@dataclass(frozen=True)
class TrainingImage:
    path: Path
    patient: str
    pixels: np.ndarray
    masses: np.ndarray
    """[masses, 4]: the x and y of the centre, and half the width and height."""
    is_malignant: bool
    malignancy: float
    """The target of the malignancy output."""
    is_digital: bool
    ignore_mask: np.ndarray
    """Regions with other abnormalities, which are excluded from the negatives."""
    hashes: tuple[bytes, ...]


def is_validation_patient(patient):
    return zlib.crc32(patient.encode()) % 100 < VALIDATION_PERCENT


@tf.function(input_signature=[tf.TensorSpec([None, None], tf.uint16)], autograph=False)
def _make_model_input(pixels):
    return make_breast_input(check_image(pixels), SIZE, cropped=True)


def _get_geometry(model_input):
    return InputGeometry(model_input.box.numpy(), bool(model_input.mirrored))


def _read_film_image(directory, row, boxes):
    original = read_mammogram(directory / row["image"]).pixels
    model_input = _make_model_input(original)
    pixels, geometry = model_input.pixels.numpy(), _get_geometry(model_input)
    corners = geometry.to_input_boxes(np.reshape(boxes, (-1, 4))).reshape(-1, 2, 2) * SIZE[::-1]
    masses = np.c_[corners.mean(1), (corners[:, 1] - corners[:, 0]) / 2]
    on_tissue = ndimage.map_coordinates(pixels, masses[:, 1::-1].T, order=0) > 0
    is_malignant = row["label"] == "malignant"
    malignancy = 0.75 * is_malignant + 0.25 * MALIGNANCY_BY_BIRADS.get(row["birads"], 0.3)
    empty_mask, hashes = np.zeros(SIZE, bool), (compute_perceptual_hash(original),)
    return TrainingImage(
        directory / row["image"],
        row["patient_id"],
        pixels,
        masses[on_tissue],
        is_malignant,
        malignancy,
        False,
        empty_mask,
        hashes,
    )


def _read_digital_image(directory, row):
    """Read a CESM image. Masks often cover thickened skin or wide areas; only compact regions are masses."""
    original = read_mammogram(directory / row["image"]).pixels
    model_input = _make_model_input(original)
    mask = Image.fromarray(read_mask(directory / row["mask"], original.shape))
    mask = np.asarray(mask.crop(model_input.box.numpy().tolist()).resize(SIZE[::-1])) > 0.5
    mask = _get_geometry(model_input).flip_grid(mask)
    boxes = [
        np.reshape(region.bbox, (2, 2))[:, ::-1]
        for region in regionprops(label(mask))
        if 150 < region.area < 11_000
        and region.solidity > 0.75
        and region.axis_minor_length > 0.45 * region.axis_major_length
    ]
    boxes = boxes if "mass" in row["findings"] and len(boxes) < 4 else []
    masses = np.reshape([[*box.mean(0), *(box[1] - box[0]) / 2] for box in boxes], (-1, 4))
    # The public files are narrower than these padded copies.
    columns = np.flatnonzero((original > 0.02 * original.max()).any(0))
    hashes = (
        compute_perceptual_hash(original),
        compute_perceptual_hash(original[:, columns[0] : columns[-1] + 1]),
    )
    ignore_mask = ndimage.maximum_filter(mask, 27)
    return TrainingImage(
        directory / row["image"],
        row["patient_id"],
        model_input.pixels.numpy(),
        masses,
        True,
        0.9,
        True,
        ignore_mask,
        hashes,
    )


def read_images(data):
    """Read the images of cesm-cancers, and of the training patients of cbis-mass-800."""
    film_root, digital_root, boxes = data / "cbis-mass-800", data / "cesm-cancers", {}
    for row in read_csv(film_root / "lesions.csv"):
        boxes.setdefault(row["image"], []).append([float(row[name]) for name in ("x0", "y0", "x1", "y1")])
    _make_model_input.get_concrete_function()
    with ThreadPoolExecutor(2) as pool:
        tasks = [
            pool.submit(_read_film_image, film_root, row, boxes.get(row["image"], []))
            for row in read_csv(film_root / "labels.csv")
            if row["split"] == "train"
        ] + [
            pool.submit(_read_digital_image, digital_root, row)
            for row in read_csv(digital_root / "labels.csv")
        ]
        return [task.result() for task in track_progress(tasks, "Reading images", len(tasks))]


def read_clusters(data):
    """Return the patient and the bright spots, scaled to a maximum of 1, of each malignant patch.

    Patients of the test split of cbis-mass-800, and validation patients, are skipped.
    """
    test_patients = {
        row["patient_id"] for row in read_csv(data / "cbis-mass-800/labels.csv") if row["split"] == "test"
    }
    directory, clusters = data / "cbis-calc-patches", []
    for row in read_csv(directory / "labels.csv"):
        if (
            row["label"] != "off_lesion"
            and row["patient_id"] not in test_patients
            and not is_validation_patient(row["patient_id"])
        ):
            image = Image.fromarray(read_mammogram(directory / row["image"]).pixels.astype(np.float32))
            downscaled = np.asarray(image.resize((72, 72), Image.Resampling.BOX))
            detail = (downscaled - ndimage.median_filter(downscaled, 9))[4:-4, 4:-4]
            spots = np.maximum(detail - 2.5 * np.median(np.abs(detail)), 0).reshape(32, 2, 32, 2).mean((1, 3))
            clusters.append((row["patient_id"], spots / spots.max()))
    return clusters
