"""Time and memory of `train` and `predict` on an archive and on a tenth of it, with `predict` killed once.

Usage: python benchmarks/archive.py DATA OUT [--images N] [--set KEY=VALUE ...]
The images are warped copies of rsna-screening's, so they measure no accuracy.
"""

import argparse
import itertools
import os
import subprocess
import time
from pathlib import Path

import numpy as np
from PIL import Image
from processes import PROGRAM, measure_command

from mammo_tf.files import read_csv, write_csv

ALLOWED_EXIT_CODES = (0, 1)  # the content check rejects a few warped images


def write_archive(source, directory, count):
    """Write `count` randomly warped and toned images. Each pass over `source` creates new patient IDs."""
    rows, sheet = read_csv(source / "labels.csv"), []
    directory.mkdir(parents=True)
    for index, row in zip(range(count), itertools.cycle(rows)):
        random, image = np.random.default_rng(index), Image.open(source / row["image"])
        (width, height), (top, bottom) = image.size, random.uniform(0, 0.08, (2, 2))
        corners = np.array([0, top[0], 0, 1 - bottom[0], 1, 1 - bottom[1], 1, top[1]]) * ([width, height] * 4)
        image = image.transform(image.size, Image.Transform.QUAD, corners, Image.Resampling.BILINEAR)
        curve = 255 * np.linspace(0, 1, 256) ** random.uniform(0.85, 1.15)
        image.convert("L").point(np.rint(curve)).save(directory / f"{index}.jpg", quality=90)
        sheet.append((f"{index}.jpg", f"{row['patient_id']}-{index // len(rows)}", row["label"]))
    write_csv(directory / "labels.csv", ("image", "patient_id", "label"), sheet)


def run_until_half_done(arguments, count):
    """Kill the command after `count` // 2 output lines, and return the elapsed seconds and the lines."""
    start = time.perf_counter()
    with subprocess.Popen([*PROGRAM, *arguments], stdout=subprocess.PIPE, text=True) as process:
        rows = list(itertools.islice(process.stdout, count // 2))
        process.kill()
    return time.perf_counter() - start, rows


def main(data, out, images, settings):
    for count in (images // 10, images):
        root = out / str(count)
        os.environ["MAMMO_TF_CACHE"] = str(root / "cache")
        write_archive(data / "rsna-screening", root / "images", count)
        options = [
            "--out",
            root / "run",
            "--export",
            root / "model",
            *(f"--set={setting}" for setting in settings),
        ]
        cost = measure_command("train", root / "images", *options, exit_codes=ALLOWED_EXIT_CODES)
        cache_mb = sum(path.stat().st_size for path in (root / "cache").rglob("*")) / count / 1e6
        print(
            "train, {} images: {:.0f} s, {:.1f} GB; cache {:.2f} MB an image".format(count, *cost, cache_mb)
        )
        arguments = ["predict", root / "images", "--model", root / "model"]
        before, rows = run_until_half_done(arguments, count)
        with (root / "answers.csv").open("w") as output_file:
            after, gigabytes = measure_command(*arguments, stdout=output_file, exit_codes=ALLOWED_EXIT_CODES)
        lines = (root / "answers.csv").read_text().splitlines(keepends=True)
        print(
            f"predict, {count} images: {before:.0f} s until killed and {after:.0f} s after, "
            f"{gigabytes:.1f} GB; {len(lines) - 1} rows, same start: {lines[: len(rows)] == rows}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--set", dest="settings", action="append", default=[], metavar="KEY=VALUE")
    main(**vars(parser.parse_args()))
