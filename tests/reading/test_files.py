import os
import shutil
import time

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from mammo_tf import ImageError, read_mammogram
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.reading.file_discovery import find_images, list_directory
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.reading.png_output import allocate_output_paths, write_png
from mammo_tf.reading.workers import ReaderPool
from support import write_image

PIXELS_16_BIT = make_phantom(0, rows=96).pixels * 16
PIXELS_8_BIT = (PIXELS_16_BIT >> 8).astype(np.uint8)


@pytest.mark.parametrize("suffix", ["png", "pgm", "tiff"])
@pytest.mark.parametrize(("pixels", "scale"), [(PIXELS_16_BIT, 1), (PIXELS_8_BIT, 257)])
def test_lossless_raster_formats_are_detected_by_content(tmp_path, suffix, pixels, scale):
    Image.fromarray(pixels).save(tmp_path / f"image.{suffix}")
    renamed = (tmp_path / f"image.{suffix}").rename(tmp_path / "image.dcm")
    np.testing.assert_array_equal(read_mammogram(renamed).pixels, pixels.astype(int) * scale)


@pytest.mark.parametrize(("pixels", "scale"), [(PIXELS_16_BIT, 1), (PIXELS_8_BIT, 257)])
def test_white_is_zero_tiff(tmp_path, pixels, scale):
    tifffile.imwrite(tmp_path / "image.tif", ~pixels, photometric="miniswhite")
    np.testing.assert_array_equal(read_mammogram(tmp_path / "image.tif").pixels, pixels.astype(int) * scale)


def test_jpeg(tmp_path):
    Image.fromarray(PIXELS_8_BIT).convert("RGB").save(tmp_path / "image.jpg", quality=98)
    assert np.abs(read_mammogram(tmp_path / "image.jpg").pixels / 257 - PIXELS_8_BIT).mean() < 1


def test_grey_saved_as_16_bit_colour(tmp_path):
    (tmp_path / "image").write_bytes(imagecodecs.png_encode(np.dstack([PIXELS_16_BIT] * 3)))
    np.testing.assert_array_equal(read_mammogram(tmp_path / "image").pixels, PIXELS_16_BIT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a DICOM, PNG"),
        (b"some notes about a patient\n" * 20, "not a DICOM, PNG"),
        (imagecodecs.png_encode(PIXELS_16_BIT)[:3000], "cannot be read"),
        (imagecodecs.png_encode(0 * PIXELS_16_BIT), "blank"),
        (imagecodecs.png_encode(np.dstack([PIXELS_16_BIT, PIXELS_16_BIT, PIXELS_16_BIT // 2])), "colour"),
        (imagecodecs.png_encode(PIXELS_16_BIT[:4].copy()), "pixels a side"),
    ],
    ids=["empty", "text", "cut", "blank", "colour", "tiny"],
)
def test_invalid_input_is_rejected(tmp_path, content, message):
    (tmp_path / "image").write_bytes(content)
    with pytest.raises(ImageError, match=message):
        read_mammogram(tmp_path / "image")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: os.abort(), "crashed"),
        (lambda _: time.sleep(60), "more than 8 s"),
        (lambda _: bytearray(5 * 2**30), "memory"),
    ],
    ids=["crash", "hang", "hog"],
)
def test_a_faulty_decoder_fails_only_one_file(png, fault, message):
    readers = ReaderPool(timeout=8)
    assert message in str(readers.call(fault, png))
    assert [result.pixels.shape for result in readers.read_all([png] * 3)] == [(900, 675)] * 3


def test_an_interrupted_read_leaves_no_pixels_for_the_next(png, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "next.png").write_bytes(imagecodecs.png_encode(PIXELS_16_BIT))
    readers = ReaderPool()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("socket.socket.makefile", interrupt)
        readers.read(png)
    np.testing.assert_array_equal(readers.read(tmp_path / "next.png").pixels, PIXELS_16_BIT)


def test_an_image_has_one_identity_at_any_depth():
    original, *variants = (
        Mammogram(pixels).compute_digest()
        for pixels in (PIXELS_16_BIT, PIXELS_16_BIT // 16, PIXELS_16_BIT[::-1])
    )
    assert [variant == original for variant in variants] == [True, False]


def test_directories_are_searched_for_files_of_any_name(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a/1.2.840", "b.PNG", "labels.CSV", ".DS_Store", "README"):
        (tmp_path / name).touch()
    assert find_images([tmp_path]) == [tmp_path / "b.PNG", tmp_path / "a/1.2.840"]


def test_outputs_overwrite_neither_each_other_nor_an_input(tmp_path):
    files = [tmp_path / "a/x.dcm", tmp_path / "b/X.dcm", tmp_path / "x-2.dcm", tmp_path / "y.png"]
    assert [path.name for path in allocate_output_paths(files, tmp_path)] == [
        "x.png",
        "X-2.png",
        "x-2-2.png",
        "y-2.png",
    ]


def test_only_pngs_written_by_mammo_tf_are_replaced(tmp_path):
    image = Image.fromarray(PIXELS_8_BIT)
    write_png(tmp_path / "ours.png", image)
    image.save(tmp_path / "theirs.png")
    (tmp_path / "notes.png").write_text("not a picture")
    (tmp_path / "link.png").symlink_to(tmp_path / "absent")
    files = [tmp_path / f"dicom/{name}.dcm" for name in ("ours", "theirs", "notes", "link")]
    assert [path.stem for path in allocate_output_paths(files, tmp_path)] == [
        "ours",
        "theirs-2",
        "notes-2",
        "link-2",
    ]


def test_every_file_is_listed_or_counted(tmp_path):
    for name in (".git/a", ".git/b/c", ".DS_Store", "IHE_PDI/1.jpg", "labels.csv", "scans.zip"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    files, skipped_counts = list_directory(write_image(tmp_path / "misnamed.txt").parent)
    assert [path.name for path in files] == ["misnamed.txt", "scans.zip"]
    assert skipped_counts == {"hidden files": 3, "files of a disc's web pages": 1, "sheets and documents": 1}
    assert "sheets and documents" not in list_directory(tmp_path, [tmp_path / "labels.csv"]).skipped_counts


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_named_as_one(tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "scans", kind, write_image(tmp_path / "in/a").parent)
    with pytest.raises(ImageError, match="an archive"):
        read_mammogram(archive)


def test_a_jpeg_that_ends_early_is_rejected_though_it_has_an_end_marker(tmp_path):
    encoded = imagecodecs.jpeg8_encode(PIXELS_8_BIT, level=95)
    (tmp_path / "half.jpg").write_bytes(encoded[: len(encoded) // 2] + b"\xff\xd9")
    with pytest.raises(ImageError, match="truncated"):
        read_mammogram(tmp_path / "half.jpg")
