"""Simulated radiographs, CT and MR slices and ultrasound images of body parts other than the breast.

Each function takes a NumPy generator and returns grey levels from about 0 to 1.
"""

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from simulated_images import (
    X,
    Y,
    draw_curves,
    draw_ellipse,
    make_smooth_field,
    make_texture,
    rotate_coordinates,
    warp_image,
)

from mammo_tf.phantoms.noise import sample_log_uniform


def _draw_bones(random, angle, x, y, length, width):
    """Draw a long bone, or two that meet in a joint, centred at (`x`, `y`)."""
    gap, bone = random.uniform(-0.2, 0.2), 0
    for sign in (-1, 1):
        offset = gap * length + sign * length * random.uniform(0.4, 0.52)
        centre = x + offset * np.cos(angle), y + offset * np.sin(angle)
        bone = np.maximum(bone, draw_ellipse(*centre, length / 2, width, angle, random.uniform(0.1, 0.6), 4))
    return bone


def draw_chest(random):
    width = random.uniform(0.35, 0.6)
    body = draw_ellipse(
        0.5, random.uniform(0.55, 0.8), width, random.uniform(0.5, 1.5), 0, random.uniform(0.02, 0.3), 4
    )
    body = np.maximum(body, draw_ellipse(0.5, 0, 0.12, 0.4))
    ribs = np.sin(Y * random.uniform(35, 80) + np.abs(X - 0.5) * random.uniform(-25, 25)) > 0.3
    heart = draw_ellipse(random.uniform(0.42, 0.58), 0.65, *random.uniform(0.08, 0.2, 2))
    lung = random.uniform(0.4, 0.55), width * random.uniform(0.27, 0.4), random.uniform(0.22, 0.38)
    lungs = sum(draw_ellipse(0.5 + s * width * 0.45, *lung, 0, random.uniform(0.05, 0.5)) for s in (-1, 1))
    lungs *= (1 - heart * random.integers(2)) * (1 - random.uniform(0, 0.5) * ribs)
    spine = draw_ellipse(0.5, 0.5, 0.05, 2) * (1 + 0.4 * np.sin(Y * 100))
    return 0.7 * body - random.uniform(0.25, 0.6) * lungs + random.uniform(0, 0.25) * spine


def draw_limb(random):
    angle = random.choice([0, np.pi / 2, np.pi / 2]) + random.normal(0, 0.25)
    (x, y), width = random.uniform(0.35, 0.65, 2), random.uniform(0.1, 0.34)
    grey = 0.4 * draw_ellipse(x, y, random.uniform(0.55, 2), width, angle, random.uniform(0.03, 0.9))
    for shift in random.choice([0, 1]) * np.array([-0.4, 0.4]) * width:
        centre = x - shift * np.sin(angle), y + shift * np.cos(angle)
        grey += 0.25 * _draw_bones(random, angle, *centre, 1.3, width * random.uniform(0.2, 0.45))
    return grey


def draw_hand(random):
    y, size = random.uniform(0.55, 0.75), random.uniform(0.14, 0.27)
    soft_tissue = np.maximum(draw_ellipse(0.5, y, size, size * 1.1), draw_ellipse(0.5, 1, size * 0.7, 0.4))
    bones = 0
    for angle in np.linspace(-1, 1, 5) * random.uniform(0.3, 0.9) - np.pi / 2:
        length = random.uniform(0.35, 0.6)
        centre = 0.5 + 0.55 * length * np.cos(angle), y + 0.55 * length * np.sin(angle)
        soft_tissue = np.maximum(soft_tissue, draw_ellipse(*centre, length / 2, 0.04, angle, 0.3, 4))
        bones += _draw_bones(random, angle, *centre, length / 2, 0.02)
    return np.rot90(0.4 * soft_tissue + random.uniform(0.1, 0.5) * bones, random.choice([0, 0, 0, 1, 2, 3]))


def draw_cross_section(random):
    """Draw a skull, a CT or MR slice, or a specimen: a closed outline that contains organs."""
    centre, axes = random.normal(0.5, 0.035, 2), random.uniform(0.22, 0.52, 2)
    edge, wall = random.uniform(0.02, 0.3), random.uniform(0.8, 0.97)
    body, interior = (draw_ellipse(*centre, *axes * scale, 0, edge) for scale in (1, wall))
    grey = 0.45 * body + random.choice([0, 0.2, 0.6]) * (body - interior)
    for _ in range(random.integers(8)):
        organ = draw_ellipse(*centre + axes * random.normal(0, 0.4, 2), *axes * random.uniform(0.05, 0.5, 2))
        grey += random.normal(0, 0.2) * interior * (organ + organ[:, ::-1] * random.integers(2))
    return grey + random.choice([0, 0, 0.3]) * draw_ellipse(0.5, 1, 0.17, 0.3) * (1 - body)


def draw_trunk(random):
    """Draw a pelvis, a spine or an abdomen: symmetric structures in a body that crosses the frame."""
    field = make_texture(random, 3, 4.5)
    field = np.tanh(random.uniform(0.5, 4) * (field + field[:, ::-1]))
    body = draw_ellipse(
        0.5, 0.5, random.uniform(0.25, 0.7), random.uniform(0.6, 3), 0, random.uniform(0.03, 0.6)
    )
    spine = draw_ellipse(0.5, 0.3, random.uniform(0.04, 0.1), 1) * (
        1 + 0.5 * np.sin(Y * random.uniform(40, 110))
    )
    return body * (0.45 + random.uniform(0.03, 0.3) * field + random.uniform(0, 0.3) * spine)


def draw_ultrasound(random):
    angle, radius = np.arctan2(X - 0.5, Y + (top := random.uniform(-0.05, 2))), np.hypot(X - 0.5, Y + top)
    fan = (np.abs(angle) < random.uniform(0.35, 0.55) / (top + 0.7)) & (np.abs(radius - top - 0.52) < 0.43)
    layers = ndimage.gaussian_filter(make_texture(random, 1.5, 3), (0, 4))
    return fan * (0.6 - 0.4 * Y + 0.2 * layers).clip(0) * random.rayleigh(0.8, X.shape)


def project_cylinder(
    start: np.ndarray, angle: float, length: float, radius: float, bore: float = 0
) -> np.ndarray:
    """Return the projected thickness of a round-ended cylinder. `bore` is inner radius over `radius`."""
    axial, lateral = rotate_coordinates(angle, *start)
    squared_distance = ((axial - axial.clip(0, float(length))) ** 2 + lateral**2) / float(radius) ** 2
    return np.sqrt((1 - squared_distance).clip(0)) - 0.8 * np.sqrt((bore**2 - squared_distance).clip(0))


def draw_joint(random: Generator) -> np.ndarray:
    """Draw an elbow or a knee: two limb segments at a random angle."""
    centre, angle = random.uniform(0.2, 0.8, 2), random.uniform(0, 2 * np.pi)
    radius, soft_tissue, bones = random.uniform(0.1, 0.36), 0, 0
    for direction in (angle, angle + np.pi + random.choice([0.15, 1]) * random.uniform(-2, 2)):
        soft_tissue = np.maximum(
            soft_tissue, project_cylinder(centre, direction, 2, radius * random.uniform(0.8, 1.2))
        )
        bone_radius = radius * random.uniform(0.15, 0.35)
        for _ in range(random.integers(1, 3)):
            start = centre + random.normal(0, 0.2 * radius, 2)
            bones += project_cylinder(start, direction + random.normal(0, 0.06), 2, bone_radius, 0.7)
            bones += 0.4 * project_cylinder(start, direction, 0.02, 1.6 * bone_radius, 0.85)
    return 0.5 * soft_tissue ** random.uniform(0.5, 1.5) + sample_log_uniform(random, 0.06, 0.5) * bones


def draw_shoulder(random: Generator) -> np.ndarray:
    """Draw a shoulder or a hip. Its outline resembles an oblique breast view, but it contains bones."""
    head, scale = random.uniform([0.35, 0.2], [0.75, 0.55]), random.uniform(0.7, 1.6)
    arm_angle = np.pi / 2 - random.uniform(-0.1, 0.9)
    torso = draw_ellipse(
        0, random.uniform(0.6, 0.9), head[0] + 0.1, random.uniform(0.6, 1), 0, random.uniform(0.1, 0.7), 3
    )
    arm = project_cylinder(head, arm_angle, 2, scale * random.uniform(0.13, 0.22))
    soft_tissue = np.maximum(torso, random.uniform(0.5, 1) * arm)
    lung_shape = random.uniform(-0.1, 0.1), head[1] + 0.45, head[0] * random.uniform(0.5, 0.9), 0.55
    cage = draw_ellipse(*lung_shape, 0, 0.08)
    ribs = 0
    for slope in (random.uniform(0.5, 3), random.uniform(-1.5, 0)):
        phase = (Y - slope * X**2) * random.uniform(50, 75) / scale + random.uniform(0, 6)
        ribs += random.uniform(0.1, 0.6) * (3 * np.sin(phase)).clip(0, 1) * cage
    bones = ribs + project_cylinder(head, arm_angle, 2, 0.04 * scale, 0.7)
    bones += 0.6 * project_cylinder(head, 0, 0, 0.075 * scale, random.uniform(0.3, 0.9))
    bones += project_cylinder(head - [0, 0.11 * scale], np.pi + random.normal(0, 0.25), 1, 0.022 * scale, 0.6)
    for _ in range(random.integers(1, 4)):  # the scapula
        start = head - [0.08 * scale, random.normal(0, 0.04)]
        bones += 0.5 * project_cylinder(
            start, random.uniform(1.7, 3.3), 0.3 * scale, random.uniform(0.01, 0.04)
        )
    lung = random.uniform(0, 0.35) * draw_ellipse(*lung_shape, 0, random.uniform(0.1, 0.6))
    return (0.6 * soft_tissue - lung).clip(0) + sample_log_uniform(random, 0.06, 0.4) * bones * (
        soft_tissue > 0
    )


def draw_slice(random: Generator) -> np.ndarray:
    """Draw a CT or MR slice with subcutaneous fat, muscles, organs and bones. It may cross the frame."""
    is_centred = random.random() < 0.5
    centre = random.normal(0.5, 0.03, 2) if is_centred else random.uniform([-0.1, 0.3], [0.5, 1])
    axes = random.uniform(0.25, 0.5, 2) if is_centred else random.uniform(0.4, 0.95, 2)
    depth = draw_ellipse(*centre, *axes, random.normal(0, 0.3), 1, random.uniform(1.7, 3.5))
    if random.random() < 0.3:  # gyri
        folds = np.abs(make_smooth_field(random, random.integers(10, 36))) + random.uniform(0, 2) * depth
        grey = np.interp(folds, [0, 0.25, 0.6, 0.8], [random.random(), 0.45, 0.5, random.uniform(0.3, 0.9)])
    else:
        fields = np.stack([make_smooth_field(random, random.integers(3, 9)) for _ in range(4)])
        sorted_fields = np.sort(fields, 0)
        septa = (1 - (sorted_fields[-1] - sorted_fields[-2]) / random.uniform(0.03, 0.4)).clip(0)
        grey = (random.uniform(0.15, 0.5) + random.normal(0, random.uniform(0.02, 0.2), 4))[fields.argmax(0)]
        grey += septa * (random.choice([0, 0.9, random.random()]) - grey)
    for _ in range(random.integers(1, 6)):  # bones with a cortex, and organs
        shape = *random.uniform(0.15, 0.85, 2), *random.uniform(0.03, 0.22, 2), random.uniform(0, np.pi)
        organ = draw_ellipse(*shape, 1)
        grey = np.where(organ > 0, random.choice([0, 1, random.random()]), grey)
        grey = np.where(organ > random.uniform(0, 0.25), random.random(), grey)
    if is_centred and random.random() < 0.5:
        grey = np.where(X < 0.5, grey, grey[:, ::-1])
    for thickness in np.sort(random.uniform(0, 0.22, random.integers(3)))[::-1]:
        grey = np.where(depth < thickness, random.choice([0.05, 1, 1, random.random()]), grey)
    grey = grey + random.normal(0, 0.1) * draw_curves(random, random.integers(30))
    coil_gain = np.exp(random.choice([0, 0.2, 0.6]) * make_smooth_field(random, 2))
    return ndimage.gaussian_filter(grey.clip(0) * (depth > 0) * coil_gain, random.uniform(0.3, 1.6))


def add_collimation(random: Generator, grey: np.ndarray) -> np.ndarray:
    """Mask `grey` to a rectangular, optionally rotated field, and add a scattered-radiation offset."""
    shape = (
        *random.normal(0.5, 0.05, 2),
        *random.uniform(0.28, 0.55, 2),
        random.choice([0, 0.1, 0.5]) * random.normal(),
    )
    field = draw_ellipse(*shape, sample_log_uniform(random, 0.005, 0.1), 24)
    return field * (grey + random.uniform(0, 0.6)) + (1 - field) * random.choice([0, 0, 0, 1])


def draw_body_part(random: Generator, tissue: np.ndarray) -> np.ndarray:
    """Draw a random body part, deformed and textured. `tissue` is real texture of unit variance."""
    generators = {
        draw_chest: 2, draw_limb: 1, draw_hand: 1, draw_cross_section: 1, draw_trunk: 1, draw_ultrasound: 1,
        draw_joint: 3, draw_shoulder: 5, draw_slice: 5,
    }  # fmt: skip
    draw = random.choice(list(generators), p=np.array(list(generators.values())) / sum(generators.values()))
    grey = warp_image(random, draw(random), random.uniform(0, 0.035), random.integers(3, 9))
    surface = tissue if random.random() < 0.5 else make_texture(random, 2, 3.5)
    grey = (grey * (1 + random.choice([0, 0.03, 0.06, 0.12]) * surface)).clip(0)
    grey = (grey / (grey.max() + 1e-6)) ** sample_log_uniform(random, 0.5, 1.8)
    if random.random() < 0.25:  # edge enhancement
        grey = (grey + random.uniform(0, 2) * (grey - ndimage.uniform_filter(grey, 13))).clip(0)
    if draw is not draw_slice and random.random() < 0.4:
        grey = add_collimation(random, grey)
    return np.rot90(grey, random.choice([0, 0, 0, 0, 1, 2, 3]))
