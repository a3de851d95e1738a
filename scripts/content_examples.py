"""Labelled training examples for the content check, made from packed real images and from simulations."""

import functools
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

import mammogram_augmentation as mammograms
import numpy as np
import simulated_images as images
from numpy.random import Generator
from PIL import Image
from scipy import ndimage
from simulated_anatomy import draw_body_part, draw_slice
from simulated_subtraction import simulate_subtraction

from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.phantoms.noise import sample_log_uniform
from mammo_tf.transforms.content_network import KINDS, SIDE

KIND_FRACTIONS = {
    "mammogram": 0.4,
    "turned": 0.04,
    "crop": 0.06,
    "document": 0.03,
    "incomplete": 0.04,
    "too_dark": 0.03,
    "other": 0.3,
    "subtracted": 0.1,
}
SOURCE_FRACTIONS = {
    "cbis-mass-800": 0.36,
    "cesm-cancers": 0.28,
    "dmid-1024": 0.25,
    "drawn": 0.08,
    "phantom": 0.03,
}
SUBTRACTED_SOURCE_FRACTIONS = {"cbis-mass-800": 0.1, "cesm-cancers": 0.6, "dmid-1024": 0.3}


class Examples(NamedTuple):
    thumbnails: np.ndarray
    """float16 [N, SIDE, SIDE], from 0 to 1, with tissue bright."""
    kinds: np.ndarray
    """Indices into KINDS."""
    implants: np.ndarray


def sample_key(random: Generator, fractions: dict[str, float]) -> str:
    return str(random.choice(list(fractions), p=list(fractions.values())))


class Sources:
    """The images in a ZIP file written by pack_content_sources.py."""

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            self._files = {name: archive.read(name) for name in archive.namelist()}
        self._stems: dict[str, list[str]] = {}
        for name in self._files:
            if name.endswith(".jpg"):
                self._stems.setdefault(name.split("/")[0], []).append(name.removesuffix(".jpg"))

    def _sample_stem(self, random: Generator, data_set: str) -> str:
        return self._stems[data_set][random.integers(len(self._stems[data_set]))]

    def _decode_image(self, name: str) -> np.ndarray:
        return np.float32(Image.open(io.BytesIO(self._files[name]))) / 255

    def sample_crop(self, random: Generator) -> np.ndarray:
        stem = self._sample_stem(random, random.choice(["cbis-mass-crops", "cbis-calc-crops"]))
        crop = Image.fromarray(self._decode_image(f"{stem}.jpg"))
        return np.rot90(np.asarray(crop.resize(images.X.shape, Image.BICUBIC)), random.integers(4))

    def sample_breast(self, random: Generator, fractions: dict[str, float]) -> tuple[np.ndarray, np.ndarray]:
        """Sample grey levels and a breast mask; `fractions` maps each source to its probability."""
        source = sample_key(random, fractions)
        if source == "drawn":
            return mammograms.draw_elliptical_breast(random)
        if source == "phantom":
            seed, rows = random.integers(10**6, 10**7), random.integers(160, 320)
            phantom = make_phantom(seed, mass=random.random() < 0.5, rows=rows)
            return mammograms.resize_image(phantom.pixels / 4095), mammograms.resize_image(
                phantom.breast
            ) > 0.5
        stem = self._sample_stem(random, source)
        grey, mask = self._decode_image(f"{stem}.jpg"), self._decode_image(f"{stem}.png")
        box, breast_box = np.array([0.0, 0, 1, 1]), mammograms.get_bounding_box(mask > 0.5) / len(mask)
        if source == "cesm-cancers":  # without the padding behind the chest wall
            box[0] = breast_box[0] + 2 / len(mask)
        if random.random() < 0.5:  # zoom in before reducing, which keeps the fine detail
            box[1:] += random.uniform(0.7, 1, 3) * (breast_box - box)[1:]
        grey, mask = (mammograms.resize_image(array, (box * len(array)).tolist()) for array in (grey, mask))
        if random.random() < 0.4:
            grey, mask = deform_breast(random, grey, mask)
        return grey, mask > 0.5

    def sample_texture(self, random: Generator) -> np.ndarray:
        """Sample real tissue texture of unit variance, tiled to fill the frame."""
        grey, mask = self.sample_breast(random, SUBTRACTED_SOURCE_FRACTIONS)
        detail = grey - mammograms.compute_local_mean(grey, mask, 12)
        centre = np.median(np.argwhere(mask), 0).astype(int)
        radius = max(int(0.25 * np.sqrt(mask.sum())), 4)
        patch = detail[tuple(slice(max(index - radius, 0), index + radius) for index in centre)]
        tiled = np.pad(patch, [(0, images.SIDE - size) for size in patch.shape], "reflect")
        return images.warp_image(random, (tiled - tiled.mean()) / (tiled.std() + 1e-6), 0.05)


load_sources = functools.cache(Sources)


def deform_breast(random: Generator, grey: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    """Apply one random deformation to `grey` and `mask`, keeping the chest wall in its column."""
    rows = images.Y + 0.04 * images.make_smooth_field(random, 3) + random.normal(0, 0.15) * images.X
    columns = images.X * (1 + 0.12 * images.make_smooth_field(random, 3))
    coordinates = np.float32([rows, columns]) * images.SIDE - 0.5
    return [ndimage.map_coordinates(array, coordinates, order=1, mode="nearest") for array in (grey, mask)]


def draw_other_image(random: Generator, sources: Sources) -> np.ndarray:
    """Draw an image of kind "other"."""
    fractions = {
        "scene": 0.18,
        "layers": 0.26,
        "anatomy": 0.42,
        "pattern": 0.05,
        "outline": 0.05,
        "views": 0.04,
    }
    match sample_key(random, fractions):
        case "scene":
            grey = images.draw_dead_leaves(random)
        case "layers":
            grey = images.draw_layered_scene(random, sources.sample_texture(random))
        case "anatomy":
            grey = draw_body_part(random, sources.sample_texture(random))
        case "pattern":
            grey = images.draw_pattern(random)
        case "outline":  # the outline of a breast alone does not make a mammogram
            mask = sources.sample_breast(random, SOURCE_FRACTIONS)[1]
            fill = (
                draw_slice(random)
                if random.random() < 0.5
                else images.draw_dead_leaves(random) + images.draw_dead_leaves(random)
            )
            grey = fill * ndimage.gaussian_filter(np.float32(mask), random.uniform(0.3, 3))
        case _:
            grey = mammograms.augment_mammogram(random, *sources.sample_breast(random, SOURCE_FRACTIONS))[0]
            return np.tile(np.hstack([grey[:, ::-1], grey]), random.choice([(1, 1), (2, 1), (1, 2)]))
    if random.random() < 0.3:
        grey = mammograms.add_markers(random, grey, grey > grey.mean())
    if random.random() < 0.25:
        x0, y0, x1, y1 = random.integers(1, images.SIDE // 3, 4)
        grey = grey[y0:-y1, x0:-x1]
    return grey + random.normal(0, sample_log_uniform(random, 0.0005, 0.03) * random.integers(2), grey.shape)


def draw_example(random: Generator, kind: str, sources: Sources) -> tuple[np.ndarray, bool]:
    """Return the grey levels of an example of `kind`, and whether it contains an implant."""
    if kind == "document":
        grey = images.draw_document(random)
        return grey + random.normal(0, random.choice([0, 0.005, 0.03]), grey.shape), False
    if kind == "other":
        return draw_other_image(random, sources), False
    if kind == "crop" and random.random() < 0.6:
        crop = sources.sample_crop(random)
        return crop + random.choice([0, 0.3, 1]) * crop.std() * images.make_texture(random, 0.5, 2.5), False
    if kind == "subtracted":
        grey, mask = sources.sample_breast(random, SUBTRACTED_SOURCE_FRACTIONS)
        grey = simulate_subtraction(random, grey, mask)
        if grey[~mask].sum() < 0.1 * (~mask).sum():  # reframing pads with black
            grey, mask = mammograms.reframe_breast(random, grey, mask)
        if random.random() < 0.6:
            grey = mammograms.add_markers(random, grey, mask)
        return grey[:: random.choice([1, -1], p=[0.8, 0.2])], False
    grey, mask = sources.sample_breast(random, SOURCE_FRACTIONS)
    if kind == "mammogram" and random.random() < 0.2:
        return grey, False
    if kind == "crop":
        return mammograms.crop_tissue(random, grey, mask), False
    if kind == "too_dark":
        return mammograms.apply_dark_window(random, grey, mask), False
    grey, mask, has_implant = mammograms.augment_mammogram(random, grey, mask, implant=random.random() < 0.12)
    if kind == "turned":
        grey = np.rot90(grey, random.choice([1, 3]))
    if kind == "incomplete":
        grey = mammograms.truncate_image(random, grey, mask)
    return grey, bool(has_implant)


def crop_uniform_borders(grey: np.ndarray, tolerance: float, *, keep_bottom: bool) -> np.ndarray:
    """Remove the outer rows and columns whose range is within `tolerance`."""
    rows, columns = (np.flatnonzero(np.ptp(grey, axis) > tolerance) for axis in (1, 0))
    if min(len(rows), len(columns)) < 24:
        return grey
    return grey[rows[0] : None if keep_bottom else rows[-1] + 1, columns[0] : columns[-1] + 1]


def add_frame(random: Generator, grey: np.ndarray) -> np.ndarray:
    """Surround `grey` with a white, black or grey frame, which may be noisy and may lack some sides."""
    widths = np.full((2, 2), sample_log_uniform(random, 1, 24)) * random.uniform(0.7, 1.3, (2, 2))
    widths = np.ceil(widths * (random.random((2, 2)) < random.choice([0.5, 1]))).astype(int)
    is_frame = np.pad(np.zeros(grey.shape, bool), widths, constant_values=True)
    level = random.choice([0, 1, 1, sample_log_uniform(random, 1, 2.5), random.random()])
    frame = level + random.normal(0, random.choice([0, 0.01, 0.04]), is_frame.shape)
    return np.where(is_frame, frame, np.pad(grey, widths))


def normalise_range(grey: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray((grey - grey.min()) / (np.ptp(grey) + 1e-9), np.float32)


def make_thumbnail(random: Generator, grey: np.ndarray, kind: str) -> np.ndarray:
    """Crop, frame, filter and downscale `grey` the same way for all kinds, so `kind` does not leak."""
    grey = normalise_range(grey)
    if random.random() < 0.55:
        grey = crop_uniform_borders(
            grey, sample_log_uniform(random, 0.003, 0.06), keep_bottom=kind == "incomplete"
        )
    if random.random() < (0.03 if kind == "crop" else 0.12):
        grey = add_frame(random, grey)
    if random.random() < 0.4:  # blur or sharpen
        grey = grey + random.uniform(-1, 1.2) * (grey - ndimage.uniform_filter(grey, 3))
        grey = grey.clip(0)
    if random.random() < 0.3:
        level_count = sample_log_uniform(random, 60, 255)
        grey = np.round(grey * level_count)
    resampling = random.choice([Image.BOX, Image.HAMMING, Image.BILINEAR, Image.BICUBIC])
    return normalise_range(
        np.asarray(Image.fromarray(normalise_range(grey)).resize((SIDE, SIDE), resampling))
    )


def make_examples(sources_file: Path, count: int, seed: int) -> Examples:
    """Simulate `count` examples, deterministically for a given `seed`."""
    random, sources, examples = np.random.default_rng(seed), load_sources(sources_file), []
    failure_count = 0
    while len(examples) < count:
        kind = sample_key(random, KIND_FRACTIONS)
        try:
            grey, has_implant = draw_example(random, kind, sources)
            thumbnail = np.asarray_chkfinite(make_thumbnail(random, grey, kind), np.float16)
        except (IndexError, ValueError):  # a rare combination of random changes leaves an empty mask
            failure_count += 1
            if failure_count > 0.02 * count:
                raise
        else:
            examples.append((thumbnail, KINDS.index(kind), has_implant))
    return Examples(*map(np.stack, zip(*examples, strict=True)))
