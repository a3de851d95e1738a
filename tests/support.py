"""Helpers and constants shared by the test modules."""

import csv
import io
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pydicom import Dataset, uid

from mammo_tf.phantoms.breast import make_phantom

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"
SMALL_SETTINGS = {"view.size": [96, 64], "evaluation.resamples": 100}
QUICK_SETTINGS = SMALL_SETTINGS | {"classifier.passes": 1, "classifier.calcifications": False}
POOLED_SETTINGS = {"classifier.kind": "logistic", "network.orientations": 1}

needs_real_data = pytest.mark.real_data


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed")


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def read_scores(run_directory):
    """Map each held-out image of a run to its probability of the class `abnormal`."""
    return {row["image"]: float(row["p_abnormal"]) for row in read_csv(run_directory / "predictions.csv")}


def write_rows(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def run_script(path, *arguments):
    """Run the script at `path` in this process, which has imported TensorFlow, and return its stdout."""
    with mock.patch("sys.argv", [*map(str, (path, *arguments))]), redirect_stdout(io.StringIO()) as stdout:
        runpy.run_path(str(path), run_name="__main__")
    return stdout.getvalue()


def run_command(*arguments, **options):
    return run_python("-m", "mammo_tf", *arguments, **options)


def create_certificate(directory, name):
    """Write a self-signed certificate for 127.0.0.1 and its key, and return both paths."""
    certificate, key = directory / f"{name}.pem", directory / f"{name}.key"
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True)
    return certificate, key


def find_phantom_mass(seed, **options):
    """Return the row and column indices of the mass in `make_phantom(seed, mass=True, **options)`."""
    abnormal, normal = (make_phantom(seed, mass=mass, **options).pixels for mass in (True, False))
    difference = abnormal.astype(int) - normal
    return np.nonzero(difference > difference.max() / 2)


def write_image(path, pixels=None, **tags):
    """Write a DICOM file, whatever the suffix of `path`. `pixels` defaults to noise seeded by `path`."""
    if pixels is None:
        pixels = np.random.default_rng(list(str(path).encode())).integers(
            4096, size=(16, 16), dtype=np.uint16
        )
    dicom = Dataset()
    dicom.SOPClassUID, dicom.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    dicom.set_pixel_data(pixels, "MONOCHROME2", 12, generate_instance_uid=False)
    dicom.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dicom.save_as(path, enforce_file_format=True)
    return path


def draw_paper_form():
    page = Image.new("L", (510, 660), 255)
    ImageDraw.Draw(page).text((30, 30), "Name: MADEUP, Jane\n" + "History: none\n" * 12, 0, font_size=30)
    return np.asarray(page, np.uint16)


def add_implant(pixels):
    """Add a saturated implant to `pixels`, a 12-bit image of a left breast."""
    y, x = np.indices(pixels.shape) / len(pixels)
    return np.where(np.hypot(x / 0.28, (y - 0.5) / 0.22) < 1, np.uint16(4095), pixels)
