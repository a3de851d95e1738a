"""Pretrain the lesion network on CC BY mammograms, and write its weights into the package.

Usage: python scripts/train_lesion_network.py DATA --checkpoint FILE

DATA contains cbis-mass-800, cesm-cancers and cbis-calc-patches. Rerun the command to resume from FILE.
"""

import argparse
import itertools
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import tomli_w
from pretraining.calibration import fit_calibration
from pretraining.images import is_validation_patient, read_clusters, read_images
from pretraining.patches import Targets, generate_examples
from safetensors.numpy import save_file

from mammo_tf.classifiers.builtin import BACKBONE, CALIBRATION_FILE
from mammo_tf.cohort.pretraining import write_patients
from mammo_tf.files import write_atomically
from mammo_tf.framework import keras, tf
from mammo_tf.memory import reuse_freed_memory
from mammo_tf.models import lesion_network
from mammo_tf.models.backbones import LESION_NETWORK
from mammo_tf.models.resnet import build_resnet_stages
from mammo_tf.models.weights import find_weights
from mammo_tf.training.loop import Trainer

BATCH_SIZE, STEPS_PER_EPOCH, WARMUP_STEPS, LEARNING_RATE = 16, 250, 50, 1.5e-3
HARD_NEGATIVE_COUNT = 4
# These must agree with each other, so they are replaced together, after training and calibration.
SHIPPED_FILES = (BACKBONE.pretraining_patients, lesion_network.WEIGHTS_FILE, CALIBRATION_FILE)
FROZEN_PREFIXES = ("conv1", "bn1", "layer1")  # unfreezing takes 40% longer and did not lower the loss


def compute_detection_loss(logits, positive, negative):
    """Sum the cross-entropy of lesion centres, each patch's hard negatives and, weakly, all negatives."""
    negative_losses = tf.reshape(tf.nn.softplus(logits) * negative, [BATCH_SIZE, -1])
    top_losses = tf.math.top_k(negative_losses, HARD_NEGATIVE_COUNT).values
    positive_losses = positive * tf.nn.softplus(-logits)
    return (
        tf.reduce_sum(positive_losses)
        + 0.35 * tf.reduce_sum(top_losses)
        + 0.005 * tf.reduce_sum(negative_losses)
    )


def compute_losses(outputs, targets):
    log_radii = tf.stack([outputs["log_radius_x"], outputs["log_radius_y"]], -1)
    malignancy = tf.nn.sigmoid_cross_entropy_with_logits(targets.malignancy, outputs["malignant"])
    return {
        "mass": compute_detection_loss(outputs["mass"], targets.mass, targets.no_mass),
        "malignancy": tf.reduce_sum(targets.mass * targets.malignancy_weight * malignancy),
        "calcifications": 0.5
        * compute_detection_loss(outputs["calcifications"], targets.cluster, targets.no_cluster),
        "size": 0.2 * tf.reduce_sum(targets.mass[..., None] * tf.abs(log_radii - targets.log_radii)),
    }


def train_network(images, clusters, imagenet_file, epochs, checkpoint):
    """Train the network, and return its weights minus the ImageNet weights."""
    keras.utils.set_random_seed(0)
    patches = keras.Input((None, None, 1))
    network = keras.Model(
        patches,
        lesion_network.build_lesion_head(build_resnet_stages(patches, lesion_network.STAGE_COUNT)[-1]),
    )
    imagenet = lesion_network.load_imagenet_weights(network, imagenet_file)
    for layer in network.layers:
        layer.trainable = not layer.name.startswith(FROZEN_PREFIXES)

    def compute_objective(pixels, *targets):
        terms = compute_losses(BACKBONE.split_outputs(network(pixels, training=True)), Targets(*targets))
        terms = {name: loss / BATCH_SIZE for name, loss in terms.items()}
        return sum(terms.values()), terms | {"loss": sum(terms.values())}

    def generate_batches(epoch):
        stream = generate_examples(images, clusters, epoch)
        batches = (zip(*itertools.islice(stream, BATCH_SIZE), strict=True) for _ in range(STEPS_PER_EPOCH))
        return (tuple(map(np.stack, fields)) for fields in batches), STEPS_PER_EPOCH

    schedule = keras.optimizers.schedules.CosineDecay(
        0.0,
        epochs * STEPS_PER_EPOCH - WARMUP_STEPS,
        0.01,
        warmup_target=LEARNING_RATE,
        warmup_steps=WARMUP_STEPS,
    )
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.05, global_clipnorm=2.0)
    Trainer(network, optimizer, compute_objective).train(
        epochs, generate_batches, lambda *_: None, checkpoint=checkpoint
    )
    weights = lesion_network.get_named_weights(network).items()
    deltas = {
        name: w.numpy() - imagenet.get(name, 0) for name, w in weights if not name.startswith(FROZEN_PREFIXES)
    }
    return {name: delta.astype(np.float16) if delta.ndim > 1 else delta for name, delta in deltas.items()}


def main(data, checkpoint, epochs):
    reuse_freed_memory()
    imagenet_file = find_weights(LESION_NETWORK, "imagenet")
    images, clusters = read_images(data), read_clusters(data)
    patients = sorted({image.patient for image in images} | {patient for patient, _ in clusters})
    roles = {patient: "validation" if is_validation_patient(patient) else "training" for patient in patients}
    hashes = [(image.patient, digest) for image in images for digest in image.hashes]
    training_images = [image for image in images if not is_validation_patient(image.patient)]
    validation_images = [image for image in images if is_validation_patient(image.patient)]
    cluster_spots = [spots for _, spots in clusters]
    deltas = train_network(training_images, cluster_spots, imagenet_file, epochs, checkpoint)
    with TemporaryDirectory() as directory, ExitStack() as pending_renames:
        staged_files = [Path(directory, path.name) for path in SHIPPED_FILES]
        patients_file, weights_file, calibration_file = staged_files
        write_patients(patients_file, hashes, roles)
        save_file(deltas, weights_file, {"checksum": lesion_network.compute_checksum(imagenet_file)})
        with mock.patch.object(lesion_network, "WEIGHTS_FILE", weights_file):
            calibration_file.write_text(tomli_w.dumps(fit_calibration(validation_images)))
        for source, target in zip(staged_files, SHIPPED_FILES, strict=True):
            shutil.copyfile(source, pending_renames.enter_context(write_atomically(target)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=26)
    main(**vars(parser.parse_args()))
