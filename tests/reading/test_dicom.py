import subprocess

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.sr.codedict import codes

from mammo_tf import ImageError, read_mammogram
from mammo_tf.errors import ExcludedImageError, NonBreastImageError
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.phantoms.dataset import to_dicom
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.reading.reader import read_header
from mammo_tf.reading.workers import ReaderPool
from support import REAL_DATA, needs_program, needs_real_data

PHANTOM = make_phantom(0, rows=96)


def write_dicom(path, pixels=None, **tags):
    dicom = to_dicom(PHANTOM, "test")
    if pixels is not None:
        dicom.set_pixel_data(pixels, "MONOCHROME2", 12)
    dicom.update(tags)
    dicom.save_as(path, enforce_file_format=True)
    return path


def make_lut_sequence():
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [2000, 300, 16])
    item.add_new("LUTData", "OW", (np.linspace(0, 1, 2000) ** 2 * 65535).astype("<u2").tobytes())
    return [item]


CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
WINDOW = {"WindowCenter": 1500, "WindowWidth": 2000}


@needs_program("dcmj2pnm")
@pytest.mark.parametrize(
    ("tags", "options"),
    [
        ({}, ["-W"]),
        (WINDOW, ["+Wi", "1"]),
        ({"WindowCenter": [1500, 900], "WindowWidth": [2000, 100]}, ["+Wi", "1"]),
        (WINDOW | {"VOILUTFunction": "SIGMOID"}, ["+Wi", "1"]),
        (WINDOW | {"PhotometricInterpretation": "MONOCHROME1"}, ["+Wi", "1"]),
        (
            WINDOW | {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
            ["+Wi", "1"],
        ),
        (WINDOW | {"PresentationLUTShape": "INVERSE"}, ["+Wi", "1"]),
        (WINDOW | {"RescaleSlope": 2, "RescaleIntercept": -700}, ["+Wi", "1"]),
        (
            {"pixels": PHANTOM.pixels.astype("i2") - 2048, "WindowCenter": -500, "WindowWidth": 2500},
            ["+Wi", "1"],
        ),
        ({"VOILUTSequence": make_lut_sequence()}, ["+Wl", "1"]),
    ],
)
def test_grey_levels_match_dcmtk(tmp_path, tags, options):
    path = write_dicom(tmp_path / "image", **tags)
    subprocess.run(["dcmj2pnm", *options, "+on2", path, tmp_path / "shown.png"], check=True)
    expected = imagecodecs.imread(tmp_path / "shown.png")
    np.testing.assert_allclose(read_mammogram(path).pixels.astype(int), expected, atol=16)  # one stored level


@needs_program("dcmconv")
@needs_program("gdcmconv")
@pytest.mark.parametrize(
    "program",
    [
        "dcmconv +ti",
        "dcmconv +tb",
        "dcmconv +td",
        "dcmconv -F +ti",
        "dcmcrle",
        "dcmcjpeg",
        "dcmcjpeg +el +sv 6",
        "gdcmconv --j2k",
        "gdcmconv --jpegls",
        "gdcmconv --jpeg",
        "gdcmconv --rle",
        "dcmcjpls",
    ],
)
@pytest.mark.parametrize("signed", [False, True])
def test_lossless_encodings_give_the_same_pixels(tmp_path, program, signed):
    uncompressed = write_dicom(tmp_path / "plain", PHANTOM.pixels.astype("i2") - 2048 if signed else None)
    subprocess.run([*program.split(), uncompressed, tmp_path / "encoded"], check=True)
    np.testing.assert_array_equal(
        read_mammogram(tmp_path / "encoded").pixels, read_mammogram(uncompressed).pixels
    )


@needs_program("dcmcjpeg")
@pytest.mark.parametrize("option", ["+eb", "+ee"])
def test_lossy_jpeg_matches_dcmtks_decoding(tmp_path, option):
    subprocess.run(["dcmcjpeg", option, write_dicom(tmp_path / "plain"), tmp_path / "lossy"], check=True)
    subprocess.run(["dcmdjpeg", tmp_path / "lossy", tmp_path / "decoded"], check=True)
    actual, expected = (read_mammogram(tmp_path / name).pixels.astype(int) for name in ("lossy", "decoded"))
    np.testing.assert_allclose(actual, expected, atol=257)


STREAMS = {
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_encode(PHANTOM.pixels, codecformat="J2K"),
    uid.HTJ2KLossless: imagecodecs.htj2k_encode(PHANTOM.pixels, reversible=True),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode(PHANTOM.pixels),
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_encode(PHANTOM.pixels, lossless=True, bitspersample=12),
}


def write_compressed(path, syntax, max_bytes=None, stream=None, **tags):
    dicom = to_dicom(PHANTOM, "test")
    dicom.update(tags)
    dicom.file_meta.TransferSyntaxUID = syntax
    dicom.PixelData = encapsulate([bytes(stream or STREAMS[syntax])[:max_bytes]])
    dicom.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("syntax", STREAMS)
def test_a_stream_reads_unless_truncated_or_of_another_size(tmp_path, syntax):
    expected = read_mammogram(write_dicom(tmp_path / "plain")).pixels
    np.testing.assert_array_equal(
        read_mammogram(write_compressed(tmp_path / "whole", syntax)).pixels, expected
    )
    with pytest.raises(ImageError, match="truncated"):
        read_mammogram(write_compressed(tmp_path / "cut", syntax, max_bytes=2000))
    with pytest.raises(ImageError, match="but the pixels are 96×72"):
        read_mammogram(write_compressed(tmp_path / "smaller", syntax, Rows=20))


def test_seeded_damage_gives_pixels_or_an_error_and_nothing_else(tmp_path, png):
    valid_paths = [
        write_dicom(tmp_path / "plain", **WINDOW),
        png,
        *(write_compressed(tmp_path / s, s) for s in STREAMS),
    ]
    random, paths = np.random.default_rng(0), [tmp_path / str(index) for index in range(600)]
    for index, path in enumerate(paths):
        content = np.fromfile(valid_paths[index % len(valid_paths)], np.uint8)
        indices = random.integers(min(len(content), random.choice([900, 10**6])), size=random.integers(1, 9))
        content[indices] = random.choice([0, 255, *random.integers(256, size=2)], len(indices))
        content[: random.integers(len(content)) if index % 7 == 0 else None].tofile(path)
    readers = ReaderPool(timeout=20)
    results = list(readers.read_all([*paths, png]))
    assert {type(result) for result in results} == {Mammogram, ImageError, NonBreastImageError}
    assert isinstance(results[-1], Mammogram)


def test_polarity_and_grey_saved_as_colour_make_no_difference(tmp_path):
    expected = read_mammogram(write_dicom(tmp_path / "plain")).pixels
    inverted = write_dicom(
        tmp_path / "inverted", 4095 - PHANTOM.pixels, PhotometricInterpretation="MONOCHROME1"
    )
    np.testing.assert_array_equal(read_mammogram(inverted).pixels, expected)
    dicom, grey = to_dicom(PHANTOM, "test"), (PHANTOM.pixels >> 4).astype(np.uint8)
    dicom.set_pixel_data(np.dstack([grey] * 3), "RGB", 8)
    dicom.save_as(tmp_path / "rgb", enforce_file_format=True)
    np.testing.assert_array_equal(read_mammogram(tmp_path / "rgb").pixels, grey.astype(int) * 257)


def test_the_exact_window_and_unused_high_bits(tmp_path):
    window = {"WindowCenter": 1000, "WindowWidth": 10, "VOILUTFunction": "LINEAR_EXACT"}
    stored = np.resize(np.array([994, 995, 1000, 1004, 1005], "<u2"), (96, 72))
    path = write_dicom(tmp_path / "image", PixelData=(stored | 0xF000).tobytes(), **window)
    np.testing.assert_allclose(read_mammogram(path).pixels[0, :5] / 65535, [0, 0, 0.5, 0.9, 1], atol=1e-4)


def make_code_sequence(value, **tags):
    item = Dataset()
    item.update({"CodeValue": value} | tags)
    return [item]


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"Modality": "US"}, "another modality"),
        ({"Modality": "DX", "BodyPartExamined": "CHEST"}, "another body part"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "FOR PROCESSING"),
        ({"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing}, "FOR PROCESSING"),
        ({"SOPClassUID": uid.BreastTomosynthesisImageStorage}, "tomosynthesis"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TOMO_PROJ"]}, "tomosynthesis"),
        ({"ViewCodeSequence": make_code_sequence("G-8310")}, "specimen"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "STEREO_PLUS"]}, "biopsy"),
        (
            {
                "ViewCodeSequence": make_code_sequence(
                    "399162004", ViewModifierCodeSequence=make_code_sequence("399163009")
                )
            },
            "magnified",
        ),
        ({"EstimatedRadiographicMagnificationFactor": 1.8}, "magnified"),
        ({"ImageType": ["DERIVED", "PRIMARY", "POST_CONTRAST", "SUBTRACTION"]}, "contrast"),
        ({"ImageType": ["DERIVED", "PRIMARY", "POST_CONTRAST", "ADDITION"]}, "contrast"),
        ({"SeriesDescription": "L_CC_SPOT"}, "spot"),
        ({"SeriesDescription": "RMCC"}, "magnified"),
        ({"PaddleDescription": "10CM SPOT"}, "spot"),
        ({"QualityControlImage": "YES"}, "quality control"),
        (CAPTURE | {"ConversionType": "SD"}, "scanned document"),
        (CAPTURE | {"ConversionType": "WSD", "BurnedInAnnotation": "YES"}, "screen save"),
        (CAPTURE | {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, "screen save"),
        (CAPTURE | {"SeriesDescription": "L CC Tomosynthesis Reconstruction"}, "tomosynthesis"),
    ],
)
def test_excluded_headers(tmp_path, tags, reason):
    with pytest.raises(ExcludedImageError, match=reason):
        read_mammogram(write_dicom(tmp_path / "image", **tags))


@pytest.mark.parametrize(
    "tags",
    [
        {"Modality": "", "ViewPosition": "", "SOPClassUID": uid.DigitalXRayImageStorageForPresentation},
        {
            "Modality": "RG",
            "ImageType": ["DERIVED", "PRIMARY"],
            "SOPClassUID": uid.SecondaryCaptureImageStorage,
        },
        {"ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"]},
        {
            "EstimatedRadiographicMagnificationFactor": 1.07,
            "ViewCodeSequence": make_code_sequence("399162004"),
        },
        {"ImageType": ["DERIVED", "PRIMARY", "TOMO_2D"], "SeriesDescription": "LMLO image"},
        CAPTURE | {"ConversionType": "WSD", "SeriesDescription": "full mammogram images"},
        CAPTURE | {"ConversionType": "DF", "BurnedInAnnotation": "YES"},
    ],
)
def test_accepted_headers(tmp_path, tags):
    assert read_mammogram(write_dicom(tmp_path / "image", **tags)).pixels.shape == (96, 72)


def test_padding_is_black_in_either_polarity(tmp_path):
    pixels = PHANTOM.pixels.copy()
    pixels[:5] = 0
    path = write_dicom(tmp_path / "image", pixels, PhotometricInterpretation="MONOCHROME1")
    assert read_mammogram(path).pixels[:5].min() == 65535
    dicom = to_dicom(PHANTOM, "test")
    dicom.set_pixel_data(pixels, "MONOCHROME1", 12)
    dicom.add_new("PixelPaddingValue", "US", 0)
    dicom.save_as(path, enforce_file_format=True)
    assert read_mammogram(path).pixels[:5].max() == 0


def test_header_metadata(tmp_path):
    mammogram = read_mammogram(
        write_dicom(tmp_path / "image", ImagerPixelSpacing=[0.07, 0.07], ImageLaterality="R")
    )
    assert (mammogram.spacing_mm, mammogram.laterality) == (0.07, "R")


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"Rows": 60000}, "pixels a side"),
        ({"NumberOfFrames": 40}, "several frames"),
        ({"Rows": 200}, "cannot be read"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, tags, message):
    with pytest.raises(ImageError, match=message):
        read_mammogram(write_dicom(tmp_path / "image", **tags))


@needs_real_data
def test_both_encodings_of_the_standard_test_mammogram_agree():
    first, second = (
        read_mammogram(REAL_DATA / "samples/dicom" / name).pixels for name in ("MG1_J2KI", "MG1_JPLY")
    )
    assert first.shape == (4664, 3064)
    assert np.abs(first[::7].astype(int) - second[::7]).mean() < 0.005 * 65535


def make_sequence(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


@pytest.mark.parametrize("syntax", STREAMS)
def test_half_a_stream_with_an_end_marker_is_rejected(tmp_path, syntax):
    truncated = bytes(STREAMS[syntax][: len(STREAMS[syntax]) // 2]) + b"\xff\xd9"
    with pytest.raises(ImageError, match=r"truncated|cannot be read"):
        read_mammogram(write_compressed(tmp_path / "half", syntax, stream=truncated))


def test_headers_that_understate_their_bits_or_have_an_empty_table(tmp_path):
    expected = read_mammogram(write_dicom(tmp_path / "plain")).pixels.astype(int)
    [wide_lut] = make_lut_sequence()
    wide_lut.LUTDescriptor, wide_lut.LUTData = (
        [4096, 0, 12],
        (np.arange(4096, dtype="<u2") * 16).tobytes(),
    )
    stream = imagecodecs.jpeg2k_encode(PHANTOM.pixels * 4, codecformat="J2K")
    for path in (
        write_dicom(tmp_path / "table", VOILUTSequence=[wide_lut]),
        write_dicom(tmp_path / "empty", VOILUTSequence=make_sequence(), WindowCenter=2048, WindowWidth=4096),
        write_compressed(
            tmp_path / "wide", uid.JPEG2000Lossless, stream=stream, WindowCenter=8192, WindowWidth=16384
        ),
    ):
        np.testing.assert_allclose(read_mammogram(path).pixels, expected, atol=16)


@pytest.mark.parametrize("groups", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_a_synthesized_image_takes_window_spacing_and_side_from_its_functional_groups(tmp_path, groups):
    macros = make_sequence(
        FrameVOILUTSequence=make_sequence(**WINDOW),
        PixelMeasuresSequence=make_sequence(PixelSpacing=[0.09, 0.09]),
        FrameAnatomySequence=make_sequence(FrameLaterality="R"),
    )
    tags = {"SOPClassUID": uid.BreastTomosynthesisImageStorage, "NumberOfFrames": 1, "ImageLaterality": ""}
    tags |= {"ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"], groups: macros}
    mammogram = read_mammogram(write_dicom(tmp_path / "synthesized", **tags))
    np.testing.assert_array_equal(
        mammogram.pixels, read_mammogram(write_dicom(tmp_path / "plain", **WINDOW)).pixels
    )
    assert (mammogram.spacing_mm, mammogram.laterality) == (0.09, "R")


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda ybr: imagecodecs.jpeg2k_encode(ybr, codecformat="J2K", mct=False)),
    ],
)
def test_ybr_is_read_if_it_is_grey(tmp_path, syntax, encode):
    grey = (PHANTOM.pixels >> 4).astype(np.uint8)
    tags = {
        "PhotometricInterpretation": "YBR_FULL",
        "SamplesPerPixel": 3,
        "BitsAllocated": 8,
        "BitsStored": 8,
    }

    def read_pixels(chroma):
        stream = encode(np.dstack([grey, np.full_like(grey, chroma), np.full_like(grey, 128)]))
        return read_mammogram(write_compressed(tmp_path / "ybr", syntax, stream=stream, **tags)).pixels

    np.testing.assert_array_equal(read_pixels(128), grey.astype(int) * 257)
    with pytest.raises(ImageError, match="colour"):
        read_pixels(90)


@pytest.mark.parametrize(("stated", "expected"), [(None, 0.08), (0.1, 0.08), (0.09, 0.09)])
def test_spacing_is_corrected_for_magnification_unless_it_is_already(tmp_path, stated, expected):
    tags = {"ImagerPixelSpacing": [0.1, 0.1], "EstimatedRadiographicMagnificationFactor": 1.25}
    path = write_dicom(tmp_path / "image", PixelSpacing=stated and [stated] * 2, **tags)
    assert read_header(path).spacing_mm == pytest.approx(expected)


def test_the_view_and_a_cleavage_are_read_from_their_codes(tmp_path):
    views = codes.cid4014.MedioLateralObliqueProjection, codes.cid4014.CranioCaudal
    cleavage = make_code_sequence(codes.cid4015.Cleavage.value)
    sequences = (
        make_code_sequence(views[0].value),
        make_code_sequence(views[1].value, ViewModifierCodeSequence=cleavage),
    )
    headers = [
        read_header(write_dicom(tmp_path / "image", ViewPosition="", ViewCodeSequence=s)) for s in sequences
    ]
    assert [(header.view, header.laterality) for header in headers] == [("MLO", "L"), ("CC", "B")]
