"""Train the network of the content check, and write its weights into the package.

Usage: python scripts/train_content_check.py SOURCES_FILE
pack_content_sources.py writes SOURCES_FILE. Worker processes simulate examples while the network trains on
those made so far, all of which stay in memory: 18 kB each. TensorFlow is not needed with another backend.
"""

import argparse
import functools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import keras
import loky
import numpy as np
from content_examples import Examples, make_examples
from keras import layers, ops
from safetensors.numpy import save_file

from mammo_tf.files import write_atomically
from mammo_tf.log import logger
from mammo_tf.transforms import content_network
from mammo_tf.transforms.content_network import KINDS, SIDE, Tensor

BATCH_SIZE = 64
CHUNK_SIZE = 500
WEIGHTS_PATH = Path(content_network.__file__).with_name(content_network.WEIGHTS_FILE)
# One thread each, and glibc keeps freed arrays for reuse, which avoids page faults.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": "30000000",
    "MALLOC_TRIM_THRESHOLD_": "500000000",
}


class AugmentedFeatures(layers.Layer):
    """The network's input features, after a random gamma and mirroring in training, times `signs`."""

    def __init__(self) -> None:
        super().__init__(dtype="float32")
        self.seed_generator = keras.random.SeedGenerator(0)

    def call(self, thumbnails: Tensor, signs: Tensor, training: bool = False) -> Tensor:
        images = thumbnails[..., None]
        if training:
            shape = (ops.shape(images)[0], 1, 1, 1)
            images = images ** ops.exp(keras.random.normal(shape, 0, 0.15, seed=self.seed_generator))
            is_mirrored = keras.random.uniform(shape, seed=self.seed_generator) < 0.5
            images = ops.where(is_mirrored, ops.flip(images, 2), images)
        return content_network.compute_features(255 * images * signs[:, None, None, None], ops)


def build_model() -> keras.Model:
    """Build the network, with batch normalisation after every convolution but the last."""

    def convolve(x: Tensor, name: str, channels: int, kernel_size: int, stride: int) -> Tensor:
        if name == "output":
            return layers.Conv2D(channels, kernel_size, name=name, dtype="float32")(x)
        x = layers.Conv2D(channels, kernel_size, stride, "same", use_bias=False, name=name)(x)
        return layers.BatchNormalization(name=f"{name}_norm")(x)

    inputs = keras.Input((SIDE, SIDE), dtype="float16"), keras.Input((), dtype="float32")
    return keras.Model(inputs, content_network.compute_logits(AugmentedFeatures()(*inputs), convolve, ops))


def fold_weights(model: keras.Model) -> dict[str, np.ndarray]:
    """Return float16 kernels and biases, with each batch normalisation folded into its convolution."""
    weights = {}
    for layer in model.layers:
        if not isinstance(layer, layers.Conv2D):
            continue
        if layer.use_bias:
            kernel, bias = layer.get_weights()
        else:
            normalisation = model.get_layer(f"{layer.name}_norm")
            gamma, beta, mean, variance = normalisation.get_weights()
            scale = gamma / np.sqrt(variance + normalisation.epsilon)
            kernel, bias = layer.get_weights()[0] * scale, beta - mean * scale
        weights[f"{layer.name}.kernel"], weights[f"{layer.name}.bias"] = np.float16(kernel), np.float16(bias)
    return weights


def compute_loss(labels: Tensor, logits: Tensor) -> Tensor:
    """Sum the cross-entropies of the `labels` columns: kind and, for mammograms, polarity and implant."""
    kinds = ops.cast(labels[:, 0], "int32")
    kind_loss = ops.sparse_categorical_crossentropy(kinds, logits[:, :-2], from_logits=True)
    flag_loss = ops.sum(ops.binary_crossentropy(labels[:, 1:], logits[:, -2:], from_logits=True), 1)
    return kind_loss + ops.cast(kinds == KINDS.index("mammogram"), "float32") * flag_loss


def generate_batches(chunks: Iterable[Examples], chunk_count: int, steps_per_chunk: int) -> Iterator[tuple]:
    """After each chunk, yield `steps_per_chunk` batches that are drawn from all examples so far."""
    random, start_time = np.random.default_rng(0), time.monotonic()
    thumbnails = np.empty((chunk_count * CHUNK_SIZE, SIDE, SIDE), np.float16)
    labels = np.zeros((len(thumbnails), 3), np.float32)
    for index, chunk in enumerate(chunks):
        start, stop = index * CHUNK_SIZE, (index + 1) * CHUNK_SIZE
        thumbnails[start:stop], labels[start:stop, 0], labels[start:stop, 2] = chunk
        if index % 100 == 0:
            logger.info(f"chunk {index} of {chunk_count} after {time.monotonic() - start_time:.0f} s")
        for _ in range(steps_per_chunk):
            # Recent examples are drawn more often, since the early ones have been seen the most.
            rows = (stop * np.sqrt(random.random(BATCH_SIZE))).astype(int)
            batch_labels = labels[rows]
            batch_labels[:, 1] = random.integers(2, size=BATCH_SIZE)
            images, is_other = thumbnails[rows], batch_labels[:, 0] == KINDS.index("other")
            images[is_other] = np.rot90(images[is_other], random.integers(4), (1, 2))
            yield (images, 1 - 2 * batch_labels[:, 1]), batch_labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources_file", type=Path)
    parser.add_argument("--chunks", type=int, default=90, help=f"of {CHUNK_SIZE} examples each")
    parser.add_argument("--steps-per-chunk", type=int, default=90)
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    options = parser.parse_args()

    executor = loky.get_reusable_executor(max(loky.cpu_count() - 2, 1), env=WORKER_ENVIRONMENT)
    chunks = executor.map(
        functools.partial(make_examples, options.sources_file, CHUNK_SIZE), range(options.chunks)
    )
    keras.utils.set_random_seed(0)
    model, step_count = build_model(), options.chunks * options.steps_per_chunk
    warmup_steps = step_count // 10
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, step_count - warmup_steps, warmup_target=3e-3, warmup_steps=warmup_steps
    )
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.1, global_clipnorm=2.0)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    model.compile(optimizer, compute_loss)
    batches = generate_batches(chunks, options.chunks, options.steps_per_chunk)
    model.fit(batches, epochs=10, steps_per_epoch=step_count // 10, shuffle=False, verbose=2)
    with write_atomically(options.output) as temporary_path:
        save_file(fold_weights(model), temporary_path)


if __name__ == "__main__":
    main()
