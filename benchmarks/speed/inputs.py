"""The real images of the benchmark, written as the files that each job reads."""

import functools

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import Dataset, encaps, uid

from mammo_tf import read_mammogram
from mammo_tf.files import read_csv, write_csv

SYNTAXES = {
    "uncompressed": (uid.ExplicitVRLittleEndian, None),
    "RLE": (uid.RLELossless, None),
    "JPEG lossless": (
        uid.JPEGLosslessSV1,
        lambda p: imagecodecs.jpeg8_encode(p, lossless=True, bitspersample=12),
    ),
    "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "JPEG 2000": (
        uid.JPEG2000Lossless,
        lambda p: imagecodecs.jpeg2k_encode(p, codecformat="j2k", reversible=True, bitspersample=12),
    ),
}
_CROP_COUNT = 200


def write_dicom(path, pixels, syntax="uncompressed", spacing_mm=0.07):
    syntax_uid, encode = SYNTAXES[syntax]
    dicom = Dataset()
    dicom.SOPClassUID, dicom.Modality = uid.DigitalMammographyXRayImageStorageForPresentation, "MG"
    dicom.set_pixel_data(pixels, "MONOCHROME2", 12)
    dicom.WindowCenter, dicom.WindowWidth = 2048, 4096
    dicom.ImagerPixelSpacing = [f"{spacing_mm:.4f}"] * 2
    if encode:
        dicom.PixelData, dicom.file_meta.TransferSyntaxUID = (
            encaps.encapsulate([bytes(encode(pixels))]),
            syntax_uid,
        )
        dicom["PixelData"].VR, dicom["PixelData"].is_undefined_length = "OB", True
    elif syntax_uid == uid.RLELossless:
        dicom.compress(syntax_uid)
    path.parent.mkdir(parents=True, exist_ok=True)
    dicom.save_as(path, enforce_file_format=True)


def read_12_bit_pixels(path):
    pixels = read_mammogram(path).pixels
    return np.rint(pixels / pixels.max() * 4095).astype(np.uint16)


def write_digital_images(data, directory, syntax="uncompressed", count=4):
    for path in sorted((data / "samples/digital-16bit").glob("*.png"))[:count]:
        write_dicom(directory / f"{path.stem}.dcm", read_12_bit_pixels(path), syntax)


def _write_enlarged_cohort(source, size, spacing_mm, data, directory, count=None):
    """Write a cohort as 8.5-megapixel DICOM files, with every fourth patient held out.

    Inverted images are corrected, because the peers do not handle them.
    """
    from mammo_tf.framework import tf
    from mammo_tf.transforms.content import check_image

    correct_polarity = tf.function(
        lambda pixels: tf.where(check_image(pixels).content.inverted, tf.reduce_max(pixels) - pixels, pixels),
        [tf.TensorSpec([None, None], tf.uint16)],
        autograph=False,
    )
    rows, sheet = read_csv(data / source / "labels.csv")[:count], []
    test_patients = set(sorted({row["patient_id"] for row in rows})[3::4])
    for index, row in enumerate(rows):
        image = Image.fromarray(
            np.float32(correct_polarity(read_12_bit_pixels(data / source / row["image"])))
        )
        pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR)).astype(np.uint16)
        write_dicom(directory / f"{index}.dcm", pixels, spacing_mm=spacing_mm)
        split = "test" if row["patient_id"] in test_patients else "train"
        sheet.append((f"{index}.dcm", row["patient_id"], row["label"], split))
    write_csv(directory / "labels.csv", ("image", "patient_id", "label", "split"), sheet)


write_mias_cohort = functools.partial(_write_enlarged_cohort, "mias", (2916, 2916), 0.2 * 1024 / 2916)
write_rsna_cohort = functools.partial(_write_enlarged_cohort, "rsna-screening", (2560, 3328), 0.07)


def write_film(data, directory):
    """Write a film with a marked cluster, enlarged to 4.4 megapixels of 0.1 mm."""
    directory.mkdir()
    image = Image.open(data / "mias/images/mdb209.png").resize((2096, 2096), Image.Resampling.BICUBIC)
    np.save(directory / "pixels.npy", np.asarray(image).astype(np.uint16) * 257)


def write_crops(data, directory):
    """Write mass crops in 32 grey levels, with their deep and handcrafted features and ten folds."""
    from mammo_tf.classifiers.registry import create_estimator
    from mammo_tf.cohort.splits import draw_folds
    from mammo_tf.data.cache import Cache
    from mammo_tf.data.embeddings import compute_handcrafted_features, embeddings
    from mammo_tf.features.matrices import quantise
    from mammo_tf.training.initial_weights import InitialWeights
    from mammo_tf.workflows.planning import build_plan, resolve_options
    from mammo_tf.workflows.training_stages import prepare_dataset

    directory.mkdir()
    options = {"pipeline": "calcification", "crops": True, "where": {"split": ["train"]}}
    settings, _ = resolve_options(options, {"network.orientations": 1})
    plan = build_plan(data / "cbis-mass-crops", options, settings)
    subset = plan.cohort.select_images({case.image for case in plan.cohort.used[:_CROP_COUNT]})
    dataset = prepare_dataset(plan, subset, create_estimator(settings), Cache())
    embedder = InitialWeights(settings).frozen_embedder(settings.network.pooling)
    labels, rows = dataset.labels, np.arange(len(dataset.cases))
    images = [dataset.get_entry(row)["pixels"] for row in rows]
    np.savez(
        directory / "crops.npz",
        levels=[quantise(image / 65535, image > 0, 32) for image in images],
        deep=embeddings(dataset, embedder).matrix(rows),
        handcrafted=compute_handcrafted_features(dataset),
        targets=labels.targets,
        patients=labels.patients,
        folds=sum(n * np.isin(rows, fold.test) for n, fold in enumerate(draw_folds(labels, 10, 0))),
    )
