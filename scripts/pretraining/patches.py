"""Augmented training patches with their targets. Lesions are real, pasted into other tissue, or simulated."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image
from pretraining.images import SIZE
from scipy import ndimage
from simulated_patches import sample_curve

from mammo_tf.classifiers.builtin import BACKBONE
from mammo_tf.framework import tf
from mammo_tf.phantoms.calcifications import draw_cluster, draw_spot
from mammo_tf.phantoms.masses import compute_lobed_distance, draw_spicules
from mammo_tf.phantoms.noise import sample_log_uniform
from mammo_tf.transforms.contrast import BACKGROUND_VALUE, BAND_GAINS, normalize_contrast

SIDE = 160
SPACING_MM = 0.37  # of a typical model input
DIGITAL_FRACTION, ON_MASS_FRACTION = 0.25, 0.55
PASTED_FRACTION, SIMULATED_FRACTION = 0.35, 0.1  # of the patches that are not on a mass
CLUSTER_FRACTION, BENIGN_CALCIUM_FRACTION = 0.22, 0.25
PATCHES_PER_IMAGE, BUFFER_SIZE = 5, 200
PATCH_SIDE = BACKBONE.strides[-1]
PIXEL_CENTRES = np.stack(np.meshgrid(*[np.arange(SIDE, dtype=np.float32) + 0.5] * 2), -1)
CENTRES = PIXEL_CENTRES[PATCH_SIDE // 2 :: PATCH_SIDE, PATCH_SIDE // 2 :: PATCH_SIDE] - 0.5


class Targets(NamedTuple):
    """Targets for each cell of the output grid. The weights of one lesion's cells sum to 1."""

    mass: np.ndarray
    no_mass: np.ndarray
    malignancy: np.ndarray
    malignancy_weight: np.ndarray
    log_radii: np.ndarray
    cluster: np.ndarray
    no_cluster: np.ndarray


class Mass(NamedTuple):
    centre: np.ndarray
    radii: np.ndarray
    malignancy: float
    malignancy_weight: float


_normalize_contrast = tf.function(
    normalize_contrast, input_signature=[tf.TensorSpec([1, *SIZE, 1]), tf.TensorSpec([4])], autograph=False
)


def _augment_tone(image, random):
    """Normalize `image` with a random tone curve and band gains, to simulate other films and vendors."""
    curve = np.cumsum([0, *random.lognormal(0, 0.3, 5)])
    greys = np.linspace(0, 1, 2**16) ** sample_log_uniform(random, 0.6, 2.2)
    table = np.interp(greys, np.linspace(0, 1, len(curve)), curve / curve[-1]).astype(np.float32)
    table[1:] += 1e-6
    gains = (BAND_GAINS * random.lognormal(0, [0.25, 0.12, 0.2, 0.4])).astype(np.float32)
    return Image.fromarray(
        _normalize_contrast(table[image.pixels][None, ..., None], gains).numpy()[0, ..., 0]
    )


def _sample_tissue_point(image, random):
    while not image.pixels[*(point := random.uniform(0, SIZE)).astype(int)]:
        pass
    return point[::-1]


class Warp:
    """A random rotation, stretch and flip that maps image point `source` to patch point `position`."""

    def __init__(self, source, position, random, scales=(0.65, 1.35)):
        angle, stretch = (
            random.uniform(-0.45, 0.45) + np.pi / 2 * (random.random() < 0.25),
            sample_log_uniform(random, 0.83, 1.2),
        )
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        self.matrix = (
            rotation
            * random.choice([-1, 1], 2)
            * [stretch, 1 / stretch]
            / sample_log_uniform(random, *scales)
        )
        self.offset = source - self.matrix @ position

    def transform_image(self, pil_image):
        coefficients = np.c_[self.matrix, self.offset].ravel().tolist()
        return np.array(
            pil_image.transform(
                (SIDE, SIDE), Image.AFFINE, coefficients, Image.BICUBIC, fillcolor=BACKGROUND_VALUE
            )
        )

    def transform_mass(self, mass, image):
        inverse = np.linalg.inv(self.matrix)
        # All digital masses are malignant, and the network must not learn that from their processing.
        weight = 0.3 if image.is_digital else 1
        return Mass(
            inverse @ (mass[:2] - self.offset), np.sqrt(inverse**2 @ mass[2:] ** 2), image.malignancy, weight
        )


@dataclass
class Patch:
    pixels: np.ndarray
    masses: list[Mass]
    ignore_mask: np.ndarray
    spots: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    """The x and y of its cluster's calcifications."""

    def __post_init__(self):
        self.tissue = self.pixels != BACKGROUND_VALUE

    def find_normal_point(self, random):
        """Return a random point in normal tissue, or None."""
        for point in random.uniform(0.25, 0.75, (4, 2)) * SIDE:
            x, y = point.astype(int)
            is_clear = all(np.hypot(*(point - mass.centre)) > mass.radii.max() + 35 for mass in self.masses)
            if (
                is_clear
                and self.tissue[y - 20 : y + 21, x - 20 : x + 21].all()
                and not self.ignore_mask[y // PATCH_SIDE, x // PATCH_SIDE]
            ):
                return point
        return None

    def estimate_clutter(self):
        """Estimate the amplitude of the finest detail, the reference for calcification contrast."""
        return np.median(np.abs(self.pixels - ndimage.uniform_filter(self.pixels, 3))[self.tissue]) * 1.25

    def paste_region(self, donor, pil_image, position, random):
        """Blend in a mass or normal tissue from `donor`, so that seams do not leak the label."""
        mass, is_mass = donor.masses[random.integers(len(donor.masses))].copy(), random.random() < 0.75
        if not is_mass:
            mass[:2] = _sample_tissue_point(donor, random)
            if (
                donor.is_digital
                or (np.hypot(*(donor.masses[:, :2] - mass[:2]).T) < 2 * donor.masses[:, 2:].max() + 20).any()
            ):
                return
        scale = min(1, 30 / mass[2:].max())
        warp = Warp(mass[:2], position, random, (0.6 * scale, 1.1 * scale))
        foreground, warped_mass = warp.transform_image(pil_image), warp.transform_mass(mass, donor)
        distance = np.linalg.norm((PIXEL_CENTRES - position) / (warped_mass.radii + 2), axis=-1)
        alpha = np.clip(1.9 - distance, 0, 1)
        alpha = alpha**2 * (3 - 2 * alpha) * (foreground != BACKGROUND_VALUE)
        ring = alpha * (distance > 1.1) + 1e-6
        background, foreground = (
            array - np.average(array, weights=ring) for array in (self.pixels, foreground)
        )
        self.pixels += alpha * (random.uniform(0.7, 1.1) * foreground - random.uniform(0.3, 0.8) * background)
        if is_mass:
            self.masses.append(warped_mass._replace(malignancy_weight=warped_mass.malignancy_weight / 2))

    def add_spiculated_mass(self, position, random):
        radius, (x, y) = sample_log_uniform(random, 7, 22), np.moveaxis(PIXEL_CENTRES - position, -1, 0)
        distance = compute_lobed_distance(y, x, radius, random)
        density = np.exp(-1.5 * distance ** random.uniform(2, 3)) + draw_spicules(y, x, radius, 400, random)
        self.pixels += random.uniform(1.3, 3) * (density - 0.25 * np.exp(-((distance / 2.5) ** 2)))
        self.masses.append(Mass(position, np.full(2, 1.2 * radius), 0.95, 0.3))

    def add_cluster(self, position, real_clusters, random):
        if random.random() < 0.2:
            spots = np.rot90(real_clusters[random.integers(len(real_clusters))], random.integers(4))
            corner = position[::-1].astype(int) - len(spots) // 2
            calcium = np.pad(spots, np.c_[corner, SIDE - len(spots) - corner]) * sample_log_uniform(
                random, 7, 18
            )
            positions = np.argwhere(calcium > 0.3 * calcium.max())
        else:
            calcium, positions = draw_cluster(
                (SIDE, SIDE), position[::-1], SPACING_MM, random, int(sample_log_uniform(random, 6, 50))
            )
            calcium = ndimage.gaussian_filter(calcium, random.uniform(0.4, 0.7)) * sample_log_uniform(
                random, 8, 26
            )
        self.pixels += calcium * self.estimate_clutter()
        self.spots = positions[:, ::-1]

    def add_benign_calcium(self, random):
        """Add scattered spots, a coarse calcification or a calcified vessel, all of them negatives."""
        calcium, kind = np.zeros((SIDE, SIDE)), random.random()
        if kind < 0.45:
            for _ in range(random.integers(1, 9)):
                draw_spot(
                    calcium,
                    random.uniform(0, SIDE, 2),
                    sample_log_uniform(random, 1, 4),
                    sample_log_uniform(random, 10, 50),
                    random,
                )
        elif kind < 0.6:
            centre = random.uniform(0.2, 0.8, 2) * SIDE
            for _ in range(random.integers(1, 7)):
                draw_spot(
                    calcium,
                    random.normal(centre, 3),
                    sample_log_uniform(random, 4, 12),
                    sample_log_uniform(random, 25, 60),
                    random,
                )
        else:
            for _ in range(random.integers(1, 3)):
                points = sample_curve(
                    (SIDE, SIDE), random.integers(70, 220), random.uniform(0, np.pi), 0.06, random
                )
                plaques = np.clip(
                    ndimage.gaussian_filter1d(random.normal(0.4, 2, len(points)), random.uniform(0.7, 3)),
                    0,
                    1.5,
                )
                in_bounds = ((points >= 0) & (points < SIDE)).all(1)
                np.add.at(
                    calcium,
                    tuple(points[in_bounds].astype(int).T),
                    plaques[in_bounds] * sample_log_uniform(random, 10, 35),
                )
        self.pixels += np.minimum(
            ndimage.gaussian_filter(calcium, random.uniform(0.5, 0.9)) * self.estimate_clutter(), 5
        )

    def compute_targets(self):
        """Compute the targets: a lesion's centre is positive, and its rim is ignored."""
        weights, malignancy, malignancy_weight, cluster = np.zeros((4, *CENTRES.shape[:2]))
        log_radii, normal = np.zeros(CENTRES.shape), ~self.ignore_mask
        for mass in self.masses:
            offsets = CENTRES - mass.centre
            normal &= np.linalg.norm(offsets / (1.1 * mass.radii + 14), axis=-1) >= 1
            if (np.abs(mass.centre - SIDE / 2) < SIDE / 2 - 12).all():
                proximity = np.exp(-np.sum((offsets / np.maximum(0.45 * mass.radii, 9)) ** 2, -1))
                core = proximity > proximity.max() / 4
                weights[core], log_radii[core] = (
                    proximity[core] / proximity[core].sum(),
                    np.log(mass.radii / PATCH_SIDE),
                )
                malignancy[core], malignancy_weight[core] = mass.malignancy, mass.malignancy_weight
        distances = np.linalg.norm(CENTRES[:, :, None] - self.spots, axis=-1)
        if len(self.spots):
            density = np.exp(-((distances / 14) ** 2)).sum(-1)
            cluster = density > 0.6 * density.max()
            cluster = cluster / cluster.sum()
        arrays = (
            weights,
            normal,
            malignancy,
            malignancy_weight,
            log_radii,
            cluster,
            normal & (distances >= 28).all(-1),
        )
        return Targets(*(array.astype(np.float32) for array in arrays))


def _make_example(image, pil_image, donors, real_clusters, random):
    on_mass = len(image.masses) > 0 and random.random() < ON_MASS_FRACTION
    source = (
        image.masses[random.integers(len(image.masses)), :2]
        if on_mass
        else _sample_tissue_point(image, random)
    )
    warp = Warp(source, SIDE * (0.5 + on_mass * random.uniform(-0.27, 0.27, 2)), random)
    rows, columns = np.moveaxis((CENTRES @ warp.matrix.T + warp.offset).astype(int), -1, 0)[::-1]
    ignore_mask = image.ignore_mask[rows.clip(0, SIZE[0] - 1), columns.clip(0, SIZE[1] - 1)]
    patch = Patch(
        warp.transform_image(pil_image),
        [warp.transform_mass(mass, image) for mass in image.masses],
        ignore_mask,
    )
    if not on_mass and (position := patch.find_normal_point(random)) is not None:
        if (sample := random.random()) < PASTED_FRACTION:
            patch.paste_region(*donors[random.integers(len(donors))], position, random)
        elif sample < PASTED_FRACTION + SIMULATED_FRACTION:
            patch.add_spiculated_mass(position, random)
    if random.random() < CLUSTER_FRACTION and (position := patch.find_normal_point(random)) is not None:
        patch.add_cluster(position, real_clusters, random)
    if random.random() < BENIGN_CALCIUM_FRACTION and patch.tissue.any():
        patch.add_benign_calcium(random)
    noise = (
        random.standard_normal((SIDE, SIDE), np.float32) * random.uniform(0, 0.3) * (random.random() < 0.4)
    )
    pixels = np.where(
        patch.tissue, patch.pixels * sample_log_uniform(random, 0.8, 1.25) + noise, BACKGROUND_VALUE
    )
    return pixels.astype(np.float32)[..., None], *patch.compute_targets()


def generate_examples(images, real_clusters, seed):
    """Yield the pixels and `Targets` fields of random patches indefinitely."""
    random, buffer = np.random.default_rng(seed), []
    film_images = [image for image in images if not image.is_digital and len(image.masses)]
    digital_images = [image for image in images if image.is_digital]
    while True:
        source = digital_images if random.random() < DIGITAL_FRACTION else film_images
        image = source[random.integers(len(source))]
        buffer = [*buffer[1 - BUFFER_SIZE :], (image, _augment_tone(image, random))]
        donors = [pair for pair in buffer if len(pair[0].masses)]
        for _ in range(PATCHES_PER_IMAGE if len(buffer) == BUFFER_SIZE else 0):
            yield _make_example(*buffer[random.integers(len(buffer))], donors, real_clusters, random)
