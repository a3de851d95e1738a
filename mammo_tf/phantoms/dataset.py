"""DICOM output of phantoms, as a labelled data set or as complete exams."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from pydicom import Dataset, uid

from mammo_tf.files import write_csv
from mammo_tf.phantoms.breast import Phantom, make_phantom

_ROWS = 720  # fine enough for the cluster finder


def to_dicom(phantom: Phantom, name: str) -> Dataset:
    """Convert `phantom` to a DICOM data set, with a UID derived deterministically from `name`."""
    dicom = Dataset()
    dicom.SOPClassUID = uid.DigitalMammographyXRayImageStorageForPresentation
    dicom.SOPInstanceUID = uid.generate_uid(entropy_srcs=[name])
    dicom.Modality = "MG"
    dicom.ImageLaterality = phantom.laterality
    dicom.ViewPosition = phantom.view
    dicom.ImagerPixelSpacing = [f"{phantom.spacing_mm:.6f}"] * 2
    dicom.set_pixel_data(phantom.pixels, "MONOCHROME2", 12, generate_instance_uid=False)
    return dicom


def write_dataset(output_directory: Path, patients: Iterable[int], *, rows: int = _ROWS) -> None:
    """Write two breasts for each of `patients`, and labels.csv. Even-numbered patients have a mass."""
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    sheet = []
    for patient in patients:
        for side, laterality in enumerate("LR"):
            mass = patient % 4 == 2 * side
            image = f"images/phantom{patient:03d}_{laterality}.dcm"
            phantom = make_phantom(2 * patient + side, mass=mass, laterality=laterality, rows=rows)
            dicom = to_dicom(phantom, image)
            dicom.PatientID = f"phantom{patient:03d}"
            dicom.save_as(output_directory / image, enforce_file_format=True)
            sheet.append((image, dicom.PatientID, "abnormal" if mass else "normal"))
    write_csv(output_directory / "labels.csv", ("image", "patient_id", "label"), sheet)


def write_exam(output_directory: Path, patient: int, *, mass_side: str = "") -> None:
    """Write the four views of one exam, with a mass in the breast `mass_side` if that is "L" or "R"."""
    name = f"phantom{patient:03d}"
    (output_directory / name).mkdir(parents=True)
    for view_index, (laterality, view) in enumerate(itertools.product("RL", ("CC", "MLO"))):
        seed, mass = 4 * patient + view_index, laterality == mass_side
        phantom = make_phantom(seed, mass=mass, laterality=laterality, view=view, rows=_ROWS)
        image = f"{name}/{laterality}{view}.dcm"
        dicom = to_dicom(phantom, image)
        dicom.PatientID, dicom.AccessionNumber, dicom.StudyDate = name, f"A{patient:05d}", "20250101"
        dicom.StudyInstanceUID = uid.generate_uid(entropy_srcs=[name])
        dicom.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[image, "series"])
        dicom.save_as(output_directory / image, enforce_file_format=True)
