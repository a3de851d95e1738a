"""The calcification paper's Figures 5 and 6: t-SNE of the feature sets, and occlusion maps of neurons."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.manifold import TSNE

from mammo_tf.arrays import Floats
from mammo_tf.classifiers.estimator import Figures
from mammo_tf.classifiers.svm.classifier import SvmClassifier
from mammo_tf.classifiers.svm.feature_sets import ALL_HANDCRAFTED, CNN, get_filtered_set_name
from mammo_tf.cohort.cases import Indices
from mammo_tf.cohort.splits import Split
from mammo_tf.data.dataset import Dataset
from mammo_tf.data.embeddings import embeddings
from mammo_tf.framework import tf
from mammo_tf.models.linear import fit_regularization_path
from mammo_tf.models.networks import TensorFunction
from mammo_tf.models.scaling import Scaler
from mammo_tf.text import escape_mathtext
from mammo_tf.transforms.model_input import to_network_input

_MIN_POINTS, _MAX_POINTS = 30, 1500
_OCCLUDED_IMAGE_COUNT = 4
_OCCLUSION_STEPS = 9


def draw_feature_figures(classifier: SvmClassifier, dataset: Dataset, split: Split) -> Figures:
    """Draw both figures, from test images if there are enough: training images separate too well."""
    seed, has_region, labels = dataset.settings.seed, dataset.has_region, dataset.labels
    use_test_rows = has_region[split.test].sum() >= _MIN_POINTS
    rows = split.test if use_test_rows else split.train
    rows = np.random.default_rng(seed).permutation(rows[has_region[rows]])[:_MAX_POINTS]
    features = classifier.compute_feature_sets(dataset, rows)
    set_names = (ALL_HANDCRAFTED, get_filtered_set_name(ALL_HANDCRAFTED), CNN)
    points = {name: Scaler.fit(features[name]).apply(features[name]).astype(np.float32) for name in set_names}
    names = [labels.classes.names[target] for target in labels.targets[rows]]
    split_name = "held-out" if use_test_rows else "training"
    figures = {"tsne": plot_tsne(points, names, seed)}
    figures["tsne"].suptitle(f"t-SNE of {split_name} images")
    if len(rows := dataset.select_displayable(rows)):
        neurons = _select_neurons(classifier, dataset, split.train[has_region[split.train]])
        occluded_rows = rows[np.argsort(-labels.targets[rows], kind="stable")[:_OCCLUDED_IMAGE_COUNT]]
        images = [to_network_input(dataset.get_entry(row)["pixels"]).numpy() for row in occluded_rows]
        network = tf.function(lambda batch: classifier.embedder(batch)["features"], autograph=False)
        changes = [compute_occlusion_maps(network, image, list(neurons.values())) for image in images]
        maps = {title: [change[..., n] for change in changes] for n, title in enumerate(neurons)}
        figures["occlusion"] = plot_occlusion_maps(images, maps)
        figures["occlusion"].suptitle(f"Occlusion maps of {split_name} images")
    return Figures(figures, points, names)


def _select_neurons(classifier: SvmClassifier, dataset: Dataset, train_rows: Indices) -> dict[str, int]:
    """Select the top two neurons by canonical weight, and the top two by weight for the last class."""
    deep, labels = embeddings(dataset, classifier.embedder).matrix(train_rows), dataset.labels
    # A frozen network has no output layer, so a logistic regression is fitted instead.
    output = classifier.output_layer or next(fit_regularization_path(deep, labels.targets[train_rows], [1.0]))
    class_weights = (output.kernel[:, -1] - output.kernel.mean(axis=1)) * deep.std(axis=0)
    rankings = {
        "tied to handcrafted": np.abs(classifier.feature_sets.canonical_weights[ALL_HANDCRAFTED]),
        f"speaks for {labels.classes.names[-1]}": class_weights,
    }
    top_neurons = {title: np.argsort(-weights)[:2].tolist() for title, weights in rankings.items()}
    return {f"{title}\nneuron {n}": n for title, neurons in top_neurons.items() for n in neurons}


def plot_tsne(features: Mapping[str, NDArray[Any]], labels: Sequence[str], seed: int) -> Figure:
    """Plot a t-SNE map of each set in `features`, coloured by `labels`."""
    figure = Figure(figsize=(4.2 * len(features), 4.4), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(features)), features.items(), strict=True):
        perplexity = min(30, (len(values) - 1) / 3)
        points = TSNE(perplexity=perplexity, init="random", random_state=seed).fit_transform(values)
        for name in sorted(set(labels)):
            x, y = points[np.equal(labels, name)].T
            axes.scatter(x, y, s=10, alpha=0.7, label=f" {escape_mathtext(name)}")
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, fontsize=10)
    figure.axes[0].legend()
    return figure


def plot_occlusion_maps(images: Sequence[NDArray[Any]], maps: Mapping[str, Sequence[NDArray[Any]]]) -> Figure:
    """Plot `images` in the first row, and one row of `maps` per neuron."""
    figure = Figure(figsize=(2.2 * len(images) + 0.6, 2.2 * (1 + len(maps))), layout="constrained")
    grid = figure.subplots(1 + len(maps), len(images), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, (title, changes) in zip(grid, [("input", []), *maps.items()], strict=True):
        row[0].set_ylabel(escape_mathtext(title), fontsize=9)
        for axes, image in zip(row, images, strict=True):
            axes.imshow(image, cmap="gray", extent=(0, 1, 0, 1))
        for axes, change in zip(row, changes, strict=False):
            axes.imshow(
                change, cmap="inferno", vmin=0, alpha=0.55, extent=(0, 1, 0, 1), interpolation="bilinear"
            )
    return figure


def compute_occlusion_maps(network: TensorFunction, image: Floats, neurons: list[int]) -> Floats:
    """Return [steps, steps, neurons]: each activation's change when a grey square occludes a grid cell."""
    baseline = np.asarray(network(image[None]))[0, neurons]
    steps = np.array(image.shape[:2]) / _OCCLUSION_STEPS
    changes = np.zeros((_OCCLUSION_STEPS, _OCCLUSION_STEPS, len(neurons)))
    for cell in np.ndindex(changes.shape[:2]):
        top, left = np.maximum((np.array(cell) - 0.5) * steps, 0).astype(int)
        bottom, right = ((np.array(cell) + 1.5) * steps).astype(int)
        occluded = image.copy()
        square = occluded[top:bottom, left:right]
        square[square > 0] = np.median(square[square > 0]) if square.any() else 0
        changes[cell] = np.abs(np.asarray(network(occluded[None]))[0, neurons] - baseline)
    return changes
