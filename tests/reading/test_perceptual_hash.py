import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from near_duplicates import COPY_TRANSFORMS, compute_hash, crop_margins, pad_margins, recompress_jpeg
from PIL import Image, ImageDraw, ImageOps

from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.reading.perceptual_hash import (
    HASH_LENGTH,
    compute_perceptual_hash,
    find_copy_indices,
    find_near_duplicates,
)


@pytest.fixture(scope="module")
def images():
    return [Image.fromarray((make_phantom(seed, rows=400).pixels >> 4).astype("u1")) for seed in range(4)]


@pytest.fixture(scope="module")
def hashes(images):
    return [compute_hash(picture) for picture in images]


@pytest.mark.parametrize("kind", COPY_TRANSFORMS)
def test_copy_is_paired_with_its_original_alone(images, hashes, kind):
    assert find_near_duplicates([*hashes, compute_hash(COPY_TRANSFORMS[kind](images[1]))]) == [(1, 4)]


@settings(max_examples=15)
@given(
    index=st.integers(0, 3),
    cropping=st.tuples(*[st.floats(0, 0.15)] * 4),
    padding=st.tuples(*[st.floats(0, 0.3)] * 4),
    fill=st.sampled_from([0, 90, 255]),
    scale=st.floats(0.6, 1.5),
    transform=st.sampled_from([ImageOps.mirror, ImageOps.invert, Image.Image.copy]),
)
def test_any_cropping_and_padding_is_found(images, hashes, index, cropping, padding, fill, scale, transform):
    copy = pad_margins(crop_margins(images[index], *cropping), *padding, fill=fill)
    copy_hash = compute_hash(recompress_jpeg(transform(ImageOps.scale(copy, scale)), 85))
    assert find_copy_indices(hashes, [copy_hash]) == {index}


def test_shared_text_and_frame_do_not_make_copies(images):
    marked = [ImageOps.expand(picture, 12, 255) for picture in images]
    for picture in marked:
        ImageDraw.Draw(picture).text((20, 190), "L MLO HOSPITAL 28 kV", 255, font_size=16)
    assert find_near_duplicates([compute_hash(picture) for picture in marked]) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(16, 16), (64, 64), (64, 3000), (3000, 64)])
@pytest.mark.parametrize("content", ["blank", "noise", "ramp", "square"])
def test_degenerate_image_is_hashed(shape, content):
    rows, columns = np.indices(shape)
    pixels = {
        "blank": 0 * rows,
        "noise": np.random.default_rng(0).integers(65536, size=shape),
        "ramp": rows + columns,
        "square": 65535 * ((rows < 9) & (columns < 9)),
    }[content]
    assert len(compute_perceptual_hash(pixels.astype(np.uint16))) == HASH_LENGTH
