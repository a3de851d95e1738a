"""Headers that are unusual or malformed, and the geometry that they state."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from mammo_tf import read_mammogram
from mammo_tf.errors import NonBreastImageError
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.reading.geometry import StorageGeometry
from mammo_tf.reading.reader import read_header
from support import write_image

PIXELS = make_phantom(0, rows=96).pixels
WINDOW = {"WindowCenter": "1500.5", "WindowWidth": "2000.5", "ImagerPixelSpacing": ["0.25", "0.25"]}


@pytest.fixture
def path(tmp_path):
    return write_image(tmp_path / "image.dcm", PIXELS, **WINDOW)


def assert_unchanged(path, expected):
    actual = read_mammogram(path)
    assert actual.spacing_mm == expected.spacing_mm
    np.testing.assert_array_equal(actual.pixels, expected.pixels)


def test_decimal_commas_are_read(path):
    expected, content = read_mammogram(path), path.read_bytes()
    path.write_bytes(content.replace(b"00.5", b"00,5", 2).replace(b"0.25", b"0,25", 2))
    assert b"1500,5" in path.read_bytes()
    assert_unchanged(path, expected)


@pytest.mark.parametrize("keyword", ["VOILUTSequence", "ModalityLUTSequence"])
def test_an_empty_lut_is_ignored(path, keyword):
    expected, dicom, table = read_mammogram(path), pydicom.dcmread(path), Dataset()
    table.add_new("LUTDescriptor", "US", None)
    table.add_new("LUTData", "OW", None)
    dicom.update({keyword: [table]})
    dicom.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dicom.save_as(path)
    assert_unchanged(path, expected)


def test_big_endian_needs_no_file_meta(path):
    expected, dicom = read_mammogram(path), pydicom.dcmread(path)
    dicom.PixelData, dicom.preamble = PIXELS.byteswap().tobytes(), None
    del dicom.file_meta
    pydicom.dcmwrite(path, dicom, implicit_vr=False, little_endian=False, force_encoding=True)
    assert_unchanged(path, expected)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(("bit", "declared"), [(12, True), (15, True), (14, False)])
def test_an_overlay_in_an_unused_bit_is_dropped(path, compressed, bit, declared):
    expected, dicom, words = read_mammogram(path), pydicom.dcmread(path), PIXELS.copy()
    words[20:40, 5:30] |= 1 << bit
    dicom.PixelData = words.tobytes()
    if compressed:
        dicom.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
        dicom.PixelData = encapsulate([bytes(imagecodecs.jpegls_encode(words))])
    if declared:
        dicom.add_new((0x6002, 0x0102), "US", bit)
    dicom.save_as(path)
    assert_unchanged(path, expected)


@pytest.mark.parametrize(
    ("view", "stated_side", "orientation", "side", "upside_down"),
    [
        ("CC", "", "P L", "R", False),
        ("CC", "", "A R", "L", False),
        ("CC", "", "A L", "", False),
        ("CC", "L", "P L", "L", True),
        ("MLO", "", "P FL", "R", False),
        ("MLO", "", "P FR", "L", False),
        ("MLO", "", "A HL", "L", True),
        ("", "", "P RH", "R", True),
        ("ML", "", "A F", "", False),
        ("SIO", "", "A FL", "", False),
    ],
)
def test_patient_orientation_implies_the_side(tmp_path, view, stated_side, orientation, side, upside_down):
    tags = {"ViewPosition": view, "ImageLaterality": stated_side, "PatientOrientation": orientation.split()}
    header = read_header(write_image(tmp_path / "a.dcm", **tags))
    assert (header.laterality, header.upside_down) == (side, upside_down)


@pytest.mark.parametrize(
    ("tags", "spacing_mm", "size"),
    [
        ({"ImagerPixelSpacing": [0.1, 0.2]}, 0.2, (40, 60)),
        ({"PixelSpacing": [0.3, 0.2], "ImagerPixelSpacing": [0.4, 0.4]}, 0.3, (80, 40)),
        ({"PixelAspectRatio": [2, 1]}, None, (80, 30)),
        ({"ImagerPixelSpacing": [0.1, 0.1001]}, 0.1001, (80, 60)),
        ({"PixelAspectRatio": [0, 0]}, None, (80, 60)),
    ],
)
def test_pixels_are_made_square(tmp_path, tags, spacing_mm, size):
    mammogram = read_mammogram(write_image(tmp_path / "a.dcm", PIXELS[:80, :60], **tags))
    assert (mammogram.spacing_mm, mammogram.normalize_pixels().shape) == (spacing_mm, size)


@given(st.booleans(), st.sampled_from([0.5, 1, 1.5]), st.integers(0, 60), st.integers(0, 90))
def test_boxes_move_with_the_pixels(upside_down, pixel_aspect, x, y):
    geometry, pixels = StorageGeometry((120, 90), upside_down, pixel_aspect), np.zeros((120, 90), np.uint16)
    pixels[y : y + 24, x : x + 18] = 1000
    rows, columns = np.nonzero(geometry.normalize_pixels(pixels) > 500)
    box, expected = (x, y, x + 18, y + 24), (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    assert geometry.normalize_boxes(box) == pytest.approx(expected, abs=1)
    assert geometry.restore_boxes(expected) == pytest.approx(box, abs=1)
    assert not geometry.restore_boxes([0] * 4).any()


def test_a_report_sheet_is_no_view_of_a_breast(tmp_path):
    tags = {"SeriesDescription": "Breast density report"}
    assert isinstance(read_header(write_image(tmp_path / "a.dcm", **tags)).error, NonBreastImageError)
    assert read_header(write_image(tmp_path / "a.dcm", ViewPosition="CC", **tags)).error is None


def test_a_header_holds_no_name_or_birth_date(tmp_path):
    header = read_header(
        write_image(tmp_path / "a.dcm", PatientName="MADEUP^JO", PatientBirthDate="19570203")
    )
    stored = header.patient.to_keyed(b"secret")
    assert not {"madeup", "19570203"} & {value.lower() for value in header.patient}
    assert not {header.patient.family_name, header.patient.birth_date} & set(stored)
    assert stored.contradicts(header.patient.to_keyed(b"other"))
