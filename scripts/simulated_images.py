"""Simulated images that are not mammograms: scenes, patterns and documents.

Each function takes a NumPy generator and returns grey levels from about 0 to 1.
"""

import functools
import string

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy import fft, ndimage

from mammo_tf.phantoms.noise import sample_log_uniform

SIDE = 224
Y, X = (np.indices((SIDE, SIDE), np.float32) + 0.5) / SIDE
_FREQUENCY = np.float32(np.hypot(fft.fftfreq(SIDE)[:, None], fft.rfftfreq(SIDE)) + 2 / SIDE)
load_font = functools.cache(ImageFont.load_default)


def make_texture(random, low=1.5, high=4.0):
    """Return unit-variance noise with power 1/f^exponent, for a random exponent from `low` to `high`."""
    spectrum = random.standard_normal((SIDE, SIDE + 2), np.float32).view(np.complex64)
    spectrum[0, 0] = 0
    noise = fft.irfft2(spectrum * _FREQUENCY ** (-random.uniform(low, high) / 2))
    return noise / noise.std()


def make_smooth_field(random: Generator, cell_count: int) -> np.ndarray:
    """Return noise of about unit variance, interpolated from a `cell_count` × `cell_count` grid."""
    grid = Image.fromarray(random.standard_normal((cell_count, cell_count), np.float32))
    return np.asarray(grid.resize((SIDE, SIDE), Image.BICUBIC))


def warp_image(random: Generator, grey: np.ndarray, amplitude: float, cell_count: int = 5) -> np.ndarray:
    """Displace `grey` by a smooth field, whose standard deviation is `amplitude` times the side."""
    coordinates = [SIDE * (axis + amplitude * make_smooth_field(random, cell_count)) for axis in (Y, X)]
    return ndimage.map_coordinates(np.float32(grey), coordinates, order=1, mode="nearest")


def draw_curves(random: Generator, count: int, max_width: int = 2) -> np.ndarray:
    """Draw `count` antialiased random walks of value 1, to model vessels, leads, branches or handwriting."""
    canvas = Image.new("L", (2 * SIDE, 2 * SIDE))
    draw = ImageDraw.Draw(canvas)
    for _ in range(count):
        angles = random.uniform(0, 2 * np.pi) + np.cumsum(random.normal(0, random.uniform(0.05, 0.4), 30))
        steps = np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(2, 10)
        points = random.uniform(0, 2 * SIDE, 2) + np.cumsum(steps, 0)
        draw.line(points.ravel().tolist(), 255, int(random.integers(1, 2 * max_width + 1)))
    return np.float32(canvas.reduce(2)) / 255


def make_random_text(random, count):
    letters = np.array(list(string.ascii_letters + string.digits))
    return " ".join("".join(random.choice(letters, random.integers(1, 9))) for _ in range(count))


def rotate_coordinates(angle, x=0.5, y=0.5):
    """Return the pixel coordinates parallel and perpendicular to `angle`, with origin (`x`, `y`)."""
    cos, sin, x, y = np.float32([np.cos(angle), np.sin(angle), x, y])
    return (X - x) * cos + (Y - y) * sin, (Y - y) * cos - (X - x) * sin


def draw_ellipse(x, y, a, b, angle=0.0, edge=0.1, power=2.0):
    """Draw a superellipse with semi-axes `a`, `b`: 1 inside, fading to 0 over radius fraction `edge`."""
    axial, lateral = rotate_coordinates(angle, x, y)
    a, b, edge = np.float32([a, b, edge])
    radius = (np.abs(axial / a) ** power + np.abs(lateral / b) ** power) ** (1 / power)
    return np.clip((1 - radius) / edge, 0, 1)


def draw_dead_leaves(random):
    """Draw a dead-leaves image, which has the statistics of a photograph."""
    side, max_radius = SIDE, sample_log_uniform(random, 0.05, 0.6)
    canvas = Image.new("L", (side, side), 0)
    draw, count = ImageDraw.Draw(canvas), int(sample_log_uniform(random, 3, 250))
    position_std, scene_centre = random.choice([0.12, 0.25, 0.6]), random.uniform(0.1, 0.9, 2)
    for label, radius in enumerate(sorted(max_radius * random.random(count) ** 3 + 0.01, reverse=True), 1):
        centre = scene_centre + random.normal(0, position_std, 2)
        corners = side * (centre + radius * random.normal(0, 1, (random.integers(3, 7), 2)))
        box = [*corners.min(0), *corners.max(0)]
        match random.integers(4):
            case 0:
                draw.ellipse(box, label)
            case 1:
                draw.rectangle(box, label)
            case 2:
                draw.line(corners.ravel().tolist(), label, int(random.integers(1, 6)))
            case _:
                draw.polygon(corners.ravel().tolist(), label)
    labels = np.asarray(canvas)
    greys, slopes = random.random(256), random.normal(0, 0.4, (2, 256))
    roughness = random.exponential(0.05, 256)
    if random.random() < 0.45:  # objects on a uniform background
        greys[0], roughness[0] = random.choice([0, random.random()]), random.choice([0.003, 0.02])
        slopes[:, 0] = random.normal(0, random.choice([0.03, 0.2]), 2)
    grey = greys[labels] + slopes[0, labels] * (X - 0.5) + slopes[1, labels] * (Y - 0.5)
    grey += roughness[labels] * make_texture(random, 0.5, 3.5)
    if random.random() < 0.5:
        grey = warp_image(random, grey, random.uniform(0.01, 0.08), random.integers(3, 12))
    return ndimage.gaussian_filter(grey.clip(0, 1), random.choice([0, 0, 0.5, 1, 3]))


def draw_surface(random: Generator, tissue: np.ndarray) -> np.ndarray:
    """Draw the texture of one object, with about unit variance.

    Real `tissue` is one of the choices, so that real texture alone does not identify a mammogram.
    """
    match random.integers(7):
        case 0:
            surface = tissue
        case 1:
            surface = np.abs(make_texture(random, 2, 4.5))
        case 2:
            axial, _ = rotate_coordinates(random.uniform(0, np.pi))
            phase = axial * sample_log_uniform(random, 10, 300) + random.uniform(0, 4) * make_texture(
                random, 3, 5
            )
            surface = np.sin(phase) * (1 + make_smooth_field(random, 4))
        case 3:
            surface = np.tanh(4 * make_texture(random, 1.5, 3.5) + random.normal(0, 4))
        case 4:
            surface = draw_curves(random, int(sample_log_uniform(random, 3, 80))) * random.choice([-1, 1])
        case _:
            surface = make_texture(random, 0.5, 4.5)
    return (surface - surface.mean()) / (surface.std() + 1e-6)


def draw_layered_scene(random: Generator, tissue: np.ndarray) -> np.ndarray:
    """Draw shaded, textured objects and horizons on a smooth background, some of them blurred."""
    grey = random.choice([0, 1, random.random(), random.random()]) + np.zeros_like(X)
    grey += random.choice([0, 0.03, 0.2]) * make_smooth_field(random, random.integers(2, 7))
    if random.random() < 0.25:
        grey += sample_log_uniform(random, 0.01, 0.2) * draw_surface(random, tissue)
    for _ in range(random.integers(1, 5)):
        angle = random.choice([0, np.pi / 2, random.uniform(0, np.pi)]) + random.choice([0, np.pi])
        x, y = random.uniform(0.05, 0.95, 2)
        axial, lateral = rotate_coordinates(angle, x, y)
        match random.integers(4):
            case 0:  # a horizon
                height = axial
            case 1:  # clouds or foliage
                height = 0.2 * make_texture(random, 3, 5) - random.uniform(0, 0.25)
            case _:
                a, b = random.uniform(0.08, 0.55) * np.exp(random.normal(0, 0.3, 2))
                power = random.choice([1, 2, 2, 4, 12])
                height = a * (1 - (np.abs(axial / a) ** power + np.abs(lateral / b) ** power) ** (1 / power))
        height = height + random.choice([0, 0.02, 0.06]) * make_texture(random, 2.8, 5)
        opacity = (height / sample_log_uniform(random, 0.003, 0.2)).clip(0, 1)
        shading = random.normal(0, 0.5) * np.sqrt(height.clip(0)) + random.normal(0, 0.5) * lateral
        value = (
            random.uniform(0.1, 0.9)
            + shading
            + sample_log_uniform(random, 0.004, 0.25) * draw_surface(random, tissue)
        )
        if random.random() < 0.2:
            value = 0.5 * value + 0.5 * draw_dead_leaves(random)
        grey = grey + opacity * (value - grey)
        if random.random() < 0.2:
            grey = ndimage.gaussian_filter(grey, sample_log_uniform(random, 0.7, 6))
    if random.random() < 0.3:  # a spotlight or vignetting
        grey = grey * draw_ellipse(*random.uniform(0.2, 0.8, 2), *random.uniform(0.5, 1.2, 2), edge=1)
    return grey.clip(0, 1)


def draw_pattern(random):
    """Draw noise, a gradient, stripes, a chequerboard or blobs."""
    axial, lateral = rotate_coordinates(random.choice([0, np.pi / 2, random.uniform(0, np.pi)]))
    period = sample_log_uniform(random, 0.02, 0.6) / 6
    match random.integers(6):
        case 0:
            grey = make_texture(random, 0, 1.8) / 6 + 0.5
        case 1:
            grey = axial + 0.5
        case 2:
            grey = np.sin(axial / period) * random.choice([0.5, 5]) + 0.5
        case 3:
            grey = (np.sin(axial / period) * np.sin(lateral / period) > 0) * 1.0
        case 4:
            grey = (ndimage.gaussian_filter(make_texture(random, 0, 0.1), random.uniform(1, 10)) > 0) * 1.0
        case _:
            grey = draw_ellipse(
                *random.uniform(0.35, 0.65, 2), *random.uniform(0.05, 0.33, 2), edge=random.random()
            )
    return grey.clip(0, 1) + random.normal(0, random.exponential(0.02), grey.shape)


def draw_document(random):
    """Draw lines of text with rules, boxes and scanner shading."""
    width, height = random.integers(300, 520, 2)
    page = Image.new("L", (width, height), 255)
    draw, size = ImageDraw.Draw(page), int(sample_log_uniform(random, 6, 32))
    left, top = random.integers(2, 60, 2)
    lines = [make_random_text(random, random.integers(1, 2 + 70 // size)) for _ in range(6)]
    line_images = [Image.new("L", (width, 2 * size)) for _ in lines]
    for line, line_image in zip(lines, line_images, strict=True):
        ImageDraw.Draw(line_image).text((0, 0), line, 255, load_font(size))
    rows = np.arange(top, height * random.uniform(0.3, 1), size * random.uniform(1.1, 2.5))
    for y in rows[random.random(len(rows)) < random.choice([0.2, 0.7, 1, 1])]:
        page.paste(int(random.integers(90)), (int(left), int(y)), line_images[random.integers(len(lines))])
    for _ in range(random.choice([0, 0, 3, 12])):
        x0, x1, y0 = *np.sort(random.integers(width, size=2)), random.integers(height)
        draw.rectangle([x0, y0, x1, y0 + random.choice([0, 15, 80])], random.choice([None, None, 190]), 0)
    fill_level = int(random.choice([255, 255, 0, random.integers(256)]))
    page = page.rotate(random.choice([0, random.normal(0, 3)]), Image.BILINEAR, fillcolor=fill_level)
    grey = np.asarray(page.resize((SIDE, SIDE), Image.BOX)) / 255
    if random.random() < 0.2:  # handwriting
        grey = grey * (1 - 0.7 * draw_curves(random, random.integers(1, 12), 1))
    if random.random() < 0.15:  # an illustration
        box = draw_ellipse(*random.uniform(0.25, 0.75, 2), *random.uniform(0.1, 0.3, 2), edge=0.01, power=20)
        grey = grey + box * (draw_dead_leaves(random) - grey)
    if random.random() < 0.3:  # the shadow of a binding
        distance = np.rot90(X, random.integers(4))
        grey = grey * (1 - random.uniform(0.2, 1) * np.exp(-distance / sample_log_uniform(random, 0.02, 0.5)))
    if random.random() < 0.2:  # uneven lighting
        grey = grey * draw_ellipse(*random.random(2), *random.uniform(0.8, 2, 2), edge=random.uniform(0.5, 1))
    grey = grey + random.choice([0, 0.01, 0.03]) * make_texture(random, 3, 5)
    return np.rot90(grey, random.choice([0, 0, 0, 1, 2, 3]))
