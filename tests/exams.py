"""Phantom exams as a modality writes them, and helpers that inspect their DICOM results."""

import functools
import socket
import subprocess
import time

from pydicom import uid

from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.phantoms.dataset import to_dicom
from support import find_phantom_mass

PATIENT_NAME, BIRTH_DATE = "Müßig^Zoë", "19570203"
VIEWS = ("RCC", "LCC", "RMLO", "LMLO")


def get_phantom_options(view):
    return {"seed": 3 + 5 * ("MLO" in view), "laterality": view[0], "rows": 640}


@functools.cache
def make_view_phantom(view, mass):
    return make_phantom(mass=mass, **get_phantom_options(view))


def find_mass_pixels(view):
    """Return the row and column indices of the mass in `view`."""
    return find_phantom_mass(**get_phantom_options(view))


def make_phantom_image(patient, view, *, mass=False, inverted=False, **tags):
    dicom = to_dicom(make_view_phantom(view, mass), f"{patient} {view}")
    dicom.SpecificCharacterSet, dicom.PatientName, dicom.PatientBirthDate = (
        "ISO_IR 100",
        PATIENT_NAME,
        BIRTH_DATE,
    )
    dicom.PatientID, dicom.AccessionNumber, dicom.StudyDate = patient, f"A-{patient}"[:16], "20240229"
    dicom.StudyInstanceUID = uid.generate_uid(entropy_srcs=[patient])
    dicom.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[patient, view, "series"])
    dicom.ViewPosition, dicom.WindowCenter, dicom.WindowWidth = view[1:], 2048, 4000
    if inverted:
        dicom.set_pixel_data(4095 - dicom.pixel_array, "MONOCHROME1", 12, generate_instance_uid=False)
    dicom.update(tags)
    return dicom


def make_phantom_exam(patient, masses=(), views=VIEWS):
    return [make_phantom_image(patient, view, mass=view in masses) for view in views]


def save_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{dicom.SOPInstanceUID}.dcm" for dicom in images]
    for dicom, path in zip(images, paths, strict=True):
        dicom.save_as(path, enforce_file_format=True)
    return paths


def find_items(report, meaning):
    """Return the content items of `report`, at any depth, whose concept name is `meaning`."""
    matches = []
    for item in report.get("ContentSequence", []):
        if [code.CodeMeaning.lower() for code in item.get("ConceptNameCodeSequence", [])] == [
            meaning.lower()
        ]:
            matches.append(item)
        matches += find_items(item, meaning)
    return matches


def get_outcome(report):
    return find_items(report, "CAD Processing and Findings Summary")[0].ConceptCodeSequence[0].CodeMeaning


def get_score(report):
    return find_items(report, "Certainty of impression")[0].MeasuredValueSequence[0].NumericValue / 100


def list_dicom_errors(path):
    """Return the errors that dciodvfy reports for `path`."""
    stderr = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    assert any(
        iod in stderr for iod in ("MammographyCADSR", "GrayscaleSoftcopyPresentationState", "SCImage")
    ), stderr
    return [line for line in stderr.splitlines() if line.startswith("Error")]


def check_presentation_state(path):
    """Return dcmpschk's output lines, or [] if `path` passes. Its exit status does not indicate failure."""
    result = subprocess.run(["dcmpschk", path], capture_output=True, text=True, errors="replace")
    lines = (result.stdout + result.stderr).splitlines()
    return [] if any("Test passed" in line for line in lines) else lines


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=90):
    deadline = time.time() + timeout
    while not (result := condition()):
        assert time.time() < deadline
        time.sleep(0.05)
    return result
