"""Measure near-duplicate detection on copies of real mammograms, and false matches between patients.

Usage: python benchmarks/near_duplicates.py DATA
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from mammo_tf.files import read_csv
from mammo_tf.reading.keypoints import KEYPOINT_DTYPE, KEYPOINT_SHAPE
from mammo_tf.reading.perceptual_hash import (
    GRID_SIDE,
    compute_perceptual_hash,
    find_near_duplicates,
    unpack_keypoints,
)

WHOLE_IMAGE_SETS = ("rsna-screening", "mias", "cbis-mass-800", "cesm-cancers", "dmid-1024")
SETS = (*WHOLE_IMAGE_SETS, "cbis-mass-crops")
COPIES_PER_SET = 30


def recompress_jpeg(image, quality):
    content = io.BytesIO()
    image.save(content, "jpeg", quality=quality)
    return Image.open(content)


def get_margins(image, fractions):
    return tuple((np.tile(image.size, 2) * fractions).astype(int).tolist())


def crop_margins(image, *fractions):
    return ImageOps.crop(image, get_margins(image, fractions))


def pad_margins(image, *fractions, fill):
    return ImageOps.expand(image, get_margins(image, fractions), fill)


def crop_to_breast(image):
    pixels = np.asarray(image)
    pixels = 255 - pixels if np.mean(pixels > 235) > np.mean(pixels < 20) else pixels
    components, _ = ndimage.label(pixels > 20)
    rows, columns = np.nonzero(components == 1 + np.bincount(components.ravel())[1:].argmax())
    return image.crop(np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).tolist())


def apply_all_changes(image):
    padded = pad_margins(crop_margins(image, 0.04, 0.1, 0.06, 0.02), 0.2, 0.1, 0, 0, fill=128)
    return recompress_jpeg(ImageOps.invert(ImageOps.mirror(padded)).resize((400, 500)), 75)


COPY_TRANSFORMS = {
    "JPEG at quality 75": lambda image: recompress_jpeg(image, 75),
    "256 px, JPEG": lambda image: recompress_jpeg(image.resize((256, 256), Image.LANCZOS), 90),
    "mirrored, half size": lambda image: ImageOps.mirror(image.reduce(2)),
    "cropped to the breast": crop_to_breast,
    "cropped to the breast, 256 px": lambda image: crop_to_breast(image).resize((256, 256)),
    "margins of 3% to 17% cut": lambda image: crop_margins(image, 0.12, 0.03, 0.08, 0.17),
    "margins of 20% cut": lambda image: crop_margins(image, 0.2, 0.2, 0.2, 0.2),
    "padded unevenly": lambda image: pad_margins(image, 0.3, 0.05, 0.1, 0.4, fill=0),
    "white frame": lambda image: pad_margins(image, 0.03, 0.03, 0.03, 0.03, fill=255),
    "cropped, padded, mirrored, inverted, stretched, JPEG": apply_all_changes,
}


def compute_hash(image):
    return compute_perceptual_hash(np.asarray(image, np.uint16))


def read_images(data):
    """Yield the data set name, path and patient ID of each image."""
    for name in SETS:
        rows = read_csv(data / name / "labels.csv")
        for image, patient in {row["image"]: row["patient_id"] for row in rows}.items():
            yield name, data / name / image, patient


def measure_copies(images, hashes):
    """Search all `images` for each kind of copy, and print the detection counts."""
    sampled_rows = []
    for name in SETS:
        rows = [row for row, image in enumerate(images) if image[0] == name]
        sampled_rows += rows[:: len(rows) // COPIES_PER_SET][:COPIES_PER_SET]
    for title, make_copy in COPY_TRANSFORMS.items():
        copies = [compute_hash(make_copy(Image.open(images[row][1]).convert("L"))) for row in sampled_rows]
        pairs = set(find_near_duplicates([*hashes, *copies]))
        is_found = [(row, len(hashes) + index) in pairs for index, row in enumerate(sampled_rows)]
        counts = dict(zip(SETS, np.reshape(is_found, (len(SETS), -1)).sum(1).tolist(), strict=True))
        print(f"{title}: of {COPIES_PER_SET} copies in each set, found {counts}", flush=True)


def measure_search_time(hashes):
    """Time the search on real `hashes`, with enough noise added to make them distinct."""
    random = np.random.default_rng(0)
    descriptors = unpack_keypoints(hashes)["descriptor"].ravel()
    for count in (5_000, 50_000):
        keypoints = np.zeros((count, *KEYPOINT_SHAPE), KEYPOINT_DTYPE)
        keypoints["x"], keypoints["y"] = random.integers(128, size=(2, *keypoints.shape))
        for mask in (0x3333333333333333, 0xCCCCCCCCCCCCCCCC):
            keypoints["descriptor"] |= random.choice(descriptors, keypoints.shape) & np.uint64(mask)
        noise = random.integers(-40, 40, (count, GRID_SIDE**2), np.int8)
        noisy_hashes = [
            bytes(np.frombuffer(hashes[n % len(hashes)], np.int8, GRID_SIDE**2) // 8 + noise[n])
            + points.tobytes()
            for n, points in enumerate(keypoints)
        ]
        start = time.process_time()
        find_near_duplicates(noisy_hashes)
        print(f"{count} hashes: {time.process_time() - start:.1f} s of CPU time", flush=True)


def main(data):
    images, start = list(read_images(data)), time.process_time()
    hashes = [compute_hash(Image.open(path).convert("L")) for _, path, _ in images]
    milliseconds = 1000 * (time.process_time() - start) / len(images)
    print(f"{len(images)} images, read and hashed in {milliseconds:.0f} ms of CPU time each")
    pairs = [(images[left], images[right]) for left, right in find_near_duplicates(hashes)]
    cross_patient = [(left[1].name, right[1].name) for left, right in pairs if left[2] != right[2]]
    print(f"{len(pairs)} pairs found; between different patient ids: {cross_patient}", flush=True)
    measure_copies(images, hashes)
    measure_search_time(hashes)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
