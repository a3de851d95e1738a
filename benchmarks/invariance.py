"""Measure how often the built-in model's prediction flips when only the background or encoding changes.

Usage: python benchmarks/invariance.py DATA OUT [--only CHANGE ...] [--stride N]
Each image of mias and dmid-1024 is sent as a DICOM data set. Results already in OUT are reused.
The exit status is 1 if a non-exempt perturbation flips over 1% of predictions. A rejection counts as a flip.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from mammo_tf import Predictor
from mammo_tf.files import write_json
from mammo_tf.memory import reuse_freed_memory

# DMID states no spacing for its resized images, so theirs is the estimate for the unchanged image.
SPACINGS_MM = {"mias": 0.2, "dmid-1024": 0.234375}
MAX_FLIP_RATE = 0.01
EXEMPT_PERTURBATIONS = ("clip",)
_BATCH_SIZE, _SUPERSAMPLING = 32, 4


def make_dicom(pixels, spacing_mm, **tags):
    dicom = Dataset()
    dicom.SOPClassUID = uid.DigitalMammographyXRayImageStorageForPresentation
    dicom.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 8)
    dicom.update({"ImagerPixelSpacing": [spacing_mm] * 2} | tags)
    return dicom


def add_overlay(pixels, spacing_mm, _):
    canvas = Image.new("1", pixels.shape[::-1])
    ImageDraw.Draw(canvas).text((420, 250), "L MLO\n" * 6, 1, font_size=70)
    dicom = make_dicom(pixels, spacing_mm, BitsAllocated=16)
    dicom.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
    dicom.PixelData = encapsulate([bytes(imagecodecs.jpegls_encode(pixels | np.uint16(canvas) << 15))])
    dicom.add_new((0x6000, 0x0102), "US", 15)
    return dicom


def stretch_rows(pixels, spacing_mm, _):
    stretched = Image.fromarray(pixels).resize((pixels.shape[1], 2 * pixels.shape[0]))
    return make_dicom(np.asarray(stretched), spacing_mm, ImagerPixelSpacing=[spacing_mm / 2, spacing_mm])


def find_free_box(pixels, shown_boxes, width, height, first_top):
    """Find the first box centred in the tissue, from `first_top` down, that overlaps no `shown_boxes`."""
    candidates = []
    for top in [*range(first_top, len(pixels) - height, 25), *range(first_top, 0, -25)]:
        if len(columns := np.nonzero(pixels[top : top + height] > 60)[1]) > height * 20:
            left = int(np.median(columns)) - width // 2
            candidates.append((left, top, left + width, top + height))

    def is_free(box):
        return not any(
            x0 < box[2] and box[0] < x1 and y0 < box[3] and box[1] < y1 for x0, y0, x1, y1 in shown_boxes
        )

    return np.array(next(filter(is_free, candidates), candidates[0]))


def paint_white(pixels, draw_shape):
    canvas = Image.new("L", tuple(_SUPERSAMPLING * side for side in pixels.shape[::-1]))
    draw_shape(ImageDraw.Draw(canvas))
    opacity = np.asarray(canvas.reduce(_SUPERSAMPLING)) / 255
    return np.uint8(np.rint(pixels + opacity * (255 - pixels)))


def add_pacemaker(pixels, spacing_mm, shown_boxes):
    box = _SUPERSAMPLING * find_free_box(
        pixels, shown_boxes, round(35 / spacing_mm), round(40 / spacing_mm), 125
    )
    return make_dicom(
        paint_white(pixels, lambda draw: draw.rounded_rectangle(box.tolist(), 260, 255)), spacing_mm
    )


def add_clip(pixels, spacing_mm, shown_boxes):
    x0, y0, x1, y1 = (_SUPERSAMPLING * find_free_box(pixels, shown_boxes, 15, 10, 500)).tolist()
    return make_dicom(
        paint_white(pixels, lambda draw: draw.line([x0, y0, x1, y1, x1, y0, x0, y1], 255, 14)), spacing_mm
    )


PERTURBATIONS = {
    "reference": lambda pixels, mm, _: make_dicom(pixels, mm),
    "white frame": lambda pixels, mm, _: make_dicom(np.pad(pixels, 3, constant_values=255), mm),
    "padding": lambda pixels, mm, _: make_dicom(np.pad(pixels, [(250, 300), (400, 100)]), mm),
    "pacemaker": add_pacemaker,
    "upside down": lambda pixels, mm, _: make_dicom(pixels[::-1], mm, PatientOrientation=["A", "HL"]),
    "non-square pixels": stretch_rows,
    "overlay": add_overlay,
    "impossible spacing": lambda pixels, mm, _: make_dicom(pixels, 0.01),
    "clip": add_clip,
}


def score_perturbation(predictor, paths, perturb, reference):
    """Return the prediction, the score and the displayed boxes of each perturbed image."""
    images = (
        perturb(np.asarray(Image.open(path)), SPACINGS_MM[path.parts[-3]], shown_boxes)
        for path, (*_, shown_boxes) in zip(paths, reference, strict=True)
    )
    results = []
    while batch := list(itertools.islice(images, _BATCH_SIZE)):
        results += [
            (
                result.prediction,
                result.probabilities.get("suspicious", 0),
                [mark.box for mark in result.marks],
            )
            for result in predictor.predict(batch, with_heatmaps=False)
        ]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=PERTURBATIONS, metavar="CHANGE")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth image")
    options = parser.parse_args()
    reuse_freed_memory()
    paths = [path for name in SPACINGS_MM for path in sorted((options.data / name / "images").iterdir())]
    paths, predictor = paths[:: options.stride], Predictor()
    options.out.mkdir(parents=True, exist_ok=True)

    def load_results(name, reference):
        if not (path := options.out / f"{name}-{options.stride}.json").exists():
            write_json(path, score_perturbation(predictor, paths, PERTURBATIONS[name], reference))
        return json.loads(path.read_text())

    reference, has_failed = load_results("reference", [([],)] * len(paths)), False
    for name in options.only or list(PERTURBATIONS)[1:]:
        pairs = list(zip(reference, load_results(name, reference), strict=True))
        flips = [before[0] for before, after in pairs if before[0] != after[0]]
        differences = np.array([abs(before[1] - after[1]) for before, after in pairs])
        has_failed |= len(flips) > MAX_FLIP_RATE * len(paths) and name not in EXEMPT_PERTURBATIONS
        print(
            f"{name:20} {len(flips)} of {len(paths)} calls flip ({len(flips) / len(paths):.1%}), "
            f"{flips.count('suspicious')} of them from suspicious; {sum(not after[0] for _, after in pairs)} "
            f"refused; the score moves by {differences.mean():.4f} on average, and by more than 0.05 in "
            f"{np.mean(differences > 0.05):.1%}",
            flush=True,
        )
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
