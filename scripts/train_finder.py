"""Train the cluster finder's network on simulated patches alone, and write its weights into the package.

Usage: python scripts/train_finder.py
"""

import argparse
from pathlib import Path

import loky
import numpy as np
from safetensors.numpy import save_file
from simulated_patches import make_patch
from skimage.transform import downscale_local_mean, rescale

from mammo_tf.files import write_atomically
from mammo_tf.log import logger
from mammo_tf.progress import track_progress

SIDE = 320
BATCH_SIZE = 8


def make_example(seed):
    """Return pixels with tissue mask, spot mask and cluster density, for a 100 to 200 µm scanner."""
    patch, random = make_patch(seed, SIDE), np.random.default_rng([seed, 1])
    pixels = patch.pixels
    downscale_factor = random.choice([1, 1, 1.6, 2, 2])
    if downscale_factor == 2:
        pixels = downscale_local_mean(pixels, 2)
    elif downscale_factor > 1:
        pixels = rescale(pixels, 1 / downscale_factor, anti_aliasing_sigma=0.4)
    quantum = random.uniform(0.05, 1.2)  # 8-bit quantisation removes much of a scan's noise
    pixels = rescale(np.round(pixels / quantum) * quantum, downscale_factor, mode="edge")
    return (
        np.stack([pixels, patch.tissue], -1).astype(np.float16),
        (downscale_local_mean(patch.spots, 2) > 0.2)[..., None],
        downscale_local_mean(patch.density, 16).astype(np.float16)[..., None],
    )


def train_network(examples, steps):
    from mammo_tf.framework import keras, tf
    from mammo_tf.transforms import spot_network

    random = np.random.default_rng(0)
    weights = {}
    for name, (side, inputs, outputs, _) in spot_network.LAYERS.items():
        kernel = random.normal(0, np.sqrt(2 / (side**2 * inputs)), (side, side, inputs, outputs))
        weights[f"{name}.kernel"] = keras.Variable(kernel * (0.1 if outputs == 1 else 1), dtype="float32")
        weights[f"{name}.bias"] = keras.Variable(
            np.full(outputs, -4.0 if outputs == 1 else 0), dtype="float32"
        )
    schedule = keras.optimizers.schedules.CosineDecay(0.0, steps - 100, warmup_target=3e-3, warmup_steps=100)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.05, global_clipnorm=1.0)
    variables = list(weights.values())
    optimizer.build(variables)

    @tf.function
    def train_step(inputs, spots, density):
        contrast = spot_network.compute_local_contrast(inputs[..., :1], inputs[..., 1:])
        core = tf.cast(density > 0.5, tf.float32)
        loss_mask = core + tf.cast(density < 0.03, tf.float32)  # ignore cluster edges
        with tf.GradientTape() as tape:
            spot_logits, cluster_logits = spot_network.compute_logits(contrast, weights)
            spot_loss = 15 * tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(spots, spot_logits, 2))
            errors = loss_mask * tf.nn.weighted_cross_entropy_with_logits(core, cluster_logits, 2)
            cluster_loss = 3 * tf.reduce_mean(errors)
            loss = spot_loss + cluster_loss
        optimizer.apply(tape.gradient(loss, variables), variables)
        return spot_loss, cluster_loss

    losses = []
    for step in track_progress(range(1, steps + 1), "Training", steps):
        rows, rotation_count, is_mirrored = (
            random.integers(len(examples), size=BATCH_SIZE),
            random.integers(4),
            random.integers(2),
        )
        batch = [
            np.stack(array).astype(np.float32) for array in zip(*(examples[row] for row in rows), strict=True)
        ]
        losses.append(
            train_step(
                *(
                    np.rot90(array[:, ::-1] if is_mirrored else array, rotation_count, (1, 2))
                    for array in batch
                )
            )
        )
        if step % 250 == 0:
            logger.info(
                "step {}: spot loss {:.4f}, cluster loss {:.4f}".format(step, *np.mean(losses[-250:], 0))
            )
    with write_atomically(Path(spot_network.__file__).with_name(spot_network.WEIGHTS_FILE)) as path:
        save_file({name: value.numpy() for name, value in weights.items()}, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patches", type=int, default=6000)
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    examples = loky.get_reusable_executor().map(make_example, range(options.patches), chunksize=25)
    train_network(list(track_progress(examples, "Simulating", options.patches)), options.steps)
