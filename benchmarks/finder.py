"""Evaluate the cluster finder on real images.

Usage: python benchmarks/finder.py DATA [--marked]

Without --marked, only the development sets are read.
"""

import argparse
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.transform import downscale_local_mean
from sklearn.metrics import roc_auc_score

from mammo_tf import read_mammogram
from mammo_tf.files import read_csv
from mammo_tf.framework import tf
from mammo_tf.phantoms.calcifications import draw_cluster
from mammo_tf.transforms import breast, clusters, model_input, paper_roi
from mammo_tf.transforms.content import check_image

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from simulated_patches import compute_clutter

MIAS_MM, CBIS_MM = 0.2, 0.05

compile_graph = tf.function(
    input_signature=[tf.TensorSpec([None, None], tf.uint16), tf.TensorSpec([])], autograph=False
)


@compile_graph
def find_boxes(pixels, spacing_mm):
    image = check_image(pixels)
    spacing_mm = model_input.choose_spacing(image, spacing_mm)
    return clusters.find_clusters(image.pixels, image.tissue, spacing_mm, 100)[0] + image.offset


@compile_graph
def find_paper_box(pixels, spacing_mm):
    return paper_roi.find_paper_box(
        pixels, breast.find_breast(breast.make_thumbnail(pixels)).mask, spacing_mm
    )[0][None]


@compile_graph
def compute_max_logit(pixels, spacing_mm):
    return tf.reduce_max(
        clusters.compute_cluster_logits(
            pixels, breast.find_breast(breast.make_thumbnail(pixels)), spacing_mm
        )[0]
    )


def get_hit_rank(boxes, centres):
    """Return the rank of the first box that contains one of `centres` and is at most 30 mm a side."""
    for rank, (x0, y0, x1, y1) in enumerate(np.asarray(boxes), start=1):
        if max(x1 - x0, y1 - y0) * MIAS_MM <= 30 and any(x0 <= x < x1 and y0 <= y < y1 for x, y in centres):
            return rank
    return np.inf


def report_ranks(title, ranks):
    top1_count, top3_count = (sum(rank <= limit for rank in ranks) for limit in (1, 3))
    print(f"{title}: {top1_count} at rank 1, {top3_count} in the top 3, of {len(ranks)}")


def add_cluster(pixels, random):
    """Add a simulated cluster at a bright position, with 4 to 12 times the clutter amplitude."""
    y, x = random.choice(np.argwhere(ndimage.minimum_filter(pixels, 61) > 100 * 257))
    spots, positions = draw_cluster((1024, 1024), np.array([512, 512]), MIAS_MM / 2, random)
    canvas = np.pad(np.zeros(pixels.shape), 256)
    canvas[y : y + 512, x : x + 512] = downscale_local_mean(ndimage.gaussian_filter(spots, 0.9), 2)
    signal = (
        canvas[256:-256, 256:-256] * compute_clutter(pixels.astype(float), MIAS_MM) * random.uniform(4, 12)
    )
    centre = (positions.mean(axis=0)[::-1] - 512) / 2 + (x, y)
    return np.clip(np.rint((pixels + signal) / 257), 0, 255).astype(np.uint16), centre


def evaluate_development_sets(data):
    normal_images = [row["image"] for row in read_csv(data / "mias/labels.csv") if row["label"] == "normal"]
    random, counts, ranks, seconds = np.random.default_rng(0), [], [], []
    for image in normal_images:
        pixels = read_mammogram(data / "mias" / image).pixels
        start = time.perf_counter()
        counts.append(len(find_boxes(pixels, MIAS_MM)))
        seconds.append(time.perf_counter() - start)
        augmented, centre = add_cluster(pixels, random)
        ranks.append(get_hit_rank(find_boxes(augmented, MIAS_MM), [centre]))
    print(
        f"{len(normal_images)} normal films: {np.mean(counts):.2f} boxes each, none in {counts.count(0)}; "
        f"{np.median(seconds):.2f} s each"
    )
    report_ranks("Simulated clusters in them", ranks)
    patches = read_csv(data / "cbis-calc-patches/labels.csv")
    is_lesion = np.array([row["label"] == "lesion" for row in patches])
    images = [read_mammogram(data / "cbis-calc-patches" / row["image"]).pixels for row in patches]
    for factor in (1, 2, 4):
        reduced = [downscale_local_mean(image, factor).astype(np.uint16) for image in images]
        logits = np.array([compute_max_logit(image, CBIS_MM * factor) for image in reduced])
        has_box = np.array([len(find_boxes(image, CBIS_MM * factor)) > 0 for image in reduced])
        print(
            f"CBIS-DDSM patches at {CBIS_MM * factor:g} mm: AUC "
            f"{roc_auc_score(is_lesion, logits):.3f}; a box in "
            f"{has_box[is_lesion].sum()} of {is_lesion.sum()} with a lesion, "
            f"{has_box[~is_lesion].sum()} of {(~is_lesion).sum()} without"
        )


def evaluate_marked_films(data):
    centres = defaultdict(list)
    for row in read_csv(data / "mias/lesions.csv"):
        if row["kind"] == "CALC":
            centres[row["image"]].append([(int(row[f"{axis}0"]) + int(row[f"{axis}1"])) / 2 for axis in "xy"])
    images = {image: read_mammogram(data / "mias" / image).pixels for image in centres}
    for title, finder, spacing_mm in (
        ("Marked films", find_boxes, MIAS_MM),
        ("The same with estimated spacing", find_boxes, 0.0),
        ("The same by the paper's recipe", find_paper_box, MIAS_MM),
    ):
        report_ranks(
            title,
            [get_hit_rank(finder(pixels, spacing_mm), centres[image]) for image, pixels in images.items()],
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--marked", action="store_true", help="score the mini-MIAS films with marked clusters"
    )
    options = parser.parse_args()
    (evaluate_marked_films if options.marked else evaluate_development_sets)(options.data)
