"""The mammo-tf implementation of each job. The command-line jobs also run on release 0.1.0."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import (
    CORE_COUNT,
    SIZE,
    compute_block_means,
    dispatch_job,
    list_dicom_files,
    make_network_input,
    time_function,
)

import mammo_tf
from mammo_tf.memory import reuse_freed_memory


def _time_command(*arguments):
    """Run a mammo-tf command, and return its wall time in seconds and its stdout."""
    start = time.perf_counter()
    # -P prevents the working directory's package from shadowing the installed release.
    stdout = subprocess.check_output([sys.executable, "-P", "-m", "mammo_tf", *arguments], text=True)
    return time.perf_counter() - start, stdout


def _get_model_directory(directory):
    return directory.with_name(f"model-{Path(sys.prefix).name}")


def run_default_training(directory):
    """Train the default pipeline on phantoms, for other jobs. Its weights do not affect its speed."""
    from mammo_tf.phantoms.dataset import write_dataset

    if not (model := _get_model_directory(directory)).exists():
        write_dataset(data := Path(tempfile.mkdtemp(dir=directory.parent)), range(12))
        _time_command(
            "train", data, "--set=evaluation.test_share=0.3", "--out", data / "run", "--export", model
        )
    return None, 1


def run_train(directory):
    output_directory = Path(tempfile.mkdtemp(dir=directory.parent))
    seconds, _ = _time_command(
        "train", directory, "--out", output_directory / "run", "--export", output_directory / "model"
    )
    return seconds, json.loads((output_directory / "run/metrics.json").read_text())["image"]["auc"]["value"]


def run_predict(directory):
    seconds, stdout = _time_command("predict", directory, "--model", _get_model_directory(directory))
    return seconds, [
        float(row["p_normal"]) + float(row["p_abnormal"]) for row in csv.DictReader(stdout.splitlines())
    ]


def run_import_tensorflow(_):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import tensorflow"], check=True)
    return time.perf_counter() - start, 1


def build_densenet(size, **options):
    from mammo_tf.models.networks import build_network
    from mammo_tf.models.weights import find_weights

    return build_network("densenet121", size, find_weights("densenet121", "imagenet"), **options)


def run_step(_):
    from mammo_tf.framework import keras

    network = build_densenet((224, 224), fine_tune="all")
    model = keras.Model(
        network.input, keras.layers.Dense(2, "softmax", kernel_initializer="zeros")(network.output)
    )
    model.compile(keras.optimizers.SGD(1e-2, 0.9), "sparse_categorical_crossentropy", jit_compile=False)
    images, targets = make_network_input(8, (224, 224)), np.arange(8) // 6
    model.train_on_batch(images, targets)
    return time_function(lambda: model.train_on_batch(images, targets))


def run_reading(directory):
    from mammo_tf.framework import tf, to_tf_dataset
    from mammo_tf.reading.workers import get_reader_pool
    from mammo_tf.transforms.content import check_image
    from mammo_tf.transforms.model_input import make_breast_input

    paths = list_dicom_files(directory) * 2
    readers = get_reader_pool()

    def load_view(index):
        pixels = tf.numpy_function(lambda n: readers.read(paths[n]).pixels, [index], tf.uint16)
        return make_breast_input(
            check_image(tf.ensure_shape(pixels, [None, None])), SIZE, cropped=True
        ).pixels

    views = (
        to_tf_dataset(np.arange(len(paths)))
        .repeat()
        .map(tf.autograph.experimental.do_not_convert(load_view), CORE_COUNT + 1)
    )
    stream = views.take(4 * len(paths)).as_numpy_iterator()
    seconds, outputs = time_function(lambda: [next(stream) for _ in paths])
    return seconds / len(paths), compute_block_means(outputs)


def run_answer(directory):
    from mammo_tf.serving.server import ModelServer

    server = ModelServer(_get_model_directory(directory), port=0)
    client, paths = mammo_tf.Predictor(server=server.address), list_dicom_files(directory)
    seconds, results = time_function(
        lambda: [next(client.predict(path, with_heatmaps=False)) for path in paths]
    )
    server.stop()
    return seconds / len(paths), [sum(result.probabilities.values()) for result in results]


def run_network(_):
    from mammo_tf.framework import tf
    from mammo_tf.models.networks import build_inference_function

    infer = tf.function(
        build_inference_function(build_densenet(SIZE, blocks=[3], pooling="per-patch")), autograph=False
    )
    images = tf.constant(make_network_input(1, SIZE))
    return time_function(lambda: infer(images).numpy()[0, ::8, ::8], 20)


def run_finder(directory):
    from mammo_tf.framework import tf
    from mammo_tf.transforms import breast, clusters

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.uint16)], autograph=False)
    def find_boxes(pixels):
        return clusters.find_clusters(
            pixels, breast.find_breast(breast.make_thumbnail(pixels)), tf.constant(0.1), 1
        )[0]

    pixels = np.load(directory / "pixels.npy")
    return time_function(lambda: find_boxes(pixels).numpy(), 5)


def _compute_features(levels):
    from mammo_tf.features import matrices, texture

    pairs = matrices.reduce_directions(np.mean, matrices.compute_glcm_features(levels, 1))
    first_order = texture.compute_first_order(levels[levels > 0].astype(float))
    return (
        first_order["variance"],
        pairs["idm"],
        matrices.compute_run_features(levels)["entropy"],
        matrices.compute_zone_features(levels)["entropy"],
    )


def run_features(directory):
    from mammo_tf.parallel import create_process_pool

    levels = np.load(directory / "crops.npz")["levels"]
    with create_process_pool(CORE_COUNT) as pool:
        seconds, values = time_function(lambda: list(pool.map(_compute_features, levels, chunksize=10)))
    return seconds / len(levels), values


def run_feature_sets(directory):
    from mammo_tf.classifiers.svm.feature_sets import FEATURE_SETS, FeatureSets
    from mammo_tf.classifiers.svm.grid_search import select_svms
    from mammo_tf.cohort.cases import Labels
    from mammo_tf.cohort.splits import draw_inner_folds
    from mammo_tf.evaluation.metrics import compute_auc
    from mammo_tf.labels.classes import Classes
    from mammo_tf.training.model_selection import Examples
    from mammo_tf.workflows.configuration import load_settings

    arrays, options = dict(np.load(directory / "crops.npz")), load_settings("calcification", {}).classifier
    labels = Labels.from_complete_exams(
        Classes(("a", "b"), True), arrays["targets"], arrays["patients"], arrays["targets"].astype(str)
    )
    start, aucs = time.perf_counter(), []
    for fold in range(10):
        train, test = np.flatnonzero(arrays["folds"] != fold), np.flatnonzero(arrays["folds"] == fold)
        sets = FeatureSets.fit(
            arrays["deep"][train],
            arrays["handcrafted"][train],
            fraction=options.cca_share,
            ridge=options.cca_ridge,
        )
        folds = draw_inner_folds(labels[train], np.arange(len(train)), 0)

        ranks = sets.to_ranks(arrays["handcrafted"])

        values = [sets.build_features(name, arrays["deep"], ranks) for name in FEATURE_SETS]
        tasks = (
            Examples(matrix[train][None], matrix[train], labels.targets[train], folds) for matrix in values
        )
        for matrix, (svm, _) in zip(values, select_svms(tasks, len(train)), strict=True):
            aucs.append(compute_auc(labels.targets[test], np.asarray(svm(matrix[test]))))
    return time.perf_counter() - start, np.mean(aucs)


if __name__ == "__main__":
    reuse_freed_memory()  # as the commands do
    dispatch_job(globals())
