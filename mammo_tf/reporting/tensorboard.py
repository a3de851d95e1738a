"""TensorBoard event files. They are meant to be shared, so they contain no ids or paths."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mammo_tf.evaluation.metrics import METRICS, ClassificationResult
from mammo_tf.framework import tf
from mammo_tf.reporting import plots


class TensorBoardWriter:
    """Writes summaries into a TensorBoard log directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @contextmanager
    def _open_writer(self, subdirectory: str = "") -> Iterator[None]:
        writer = tf.summary.create_file_writer(str(self.directory / subdirectory))
        try:
            with writer.as_default(step=0):
                yield
        finally:
            writer.close()

    def write_scalars(self, run_name: str, step: int, values: Mapping[str, float]) -> None:
        """Write the scalar `values` of `run_name` at `step`."""
        with self._open_writer(run_name):
            for tag, value in values.items():
                tf.summary.scalar(tag, value, step)

    def write_images(self, tag: str, images: tf.Tensor) -> None:
        """Write a batch of `images` under `tag`."""
        with self._open_writer():
            tf.summary.image(tag, images, max_outputs=len(images))

    def write_figure(self, tag: str, figure: Figure) -> None:
        """Write a Matplotlib `figure` as an image under `tag`."""
        self.write_images(tag, plots.to_pixels(figure)[None])

    def write_embeddings(self, features: Mapping[str, NDArray[Any]], labels: Sequence[str]) -> None:
        """Write labelled feature vectors for the embedding projector."""
        from tensorboard.plugins import projector

        self.directory.mkdir(exist_ok=True)
        (self.directory / "labels.tsv").write_text("".join(f"{label}\n" for label in labels), "utf-8")
        config = projector.ProjectorConfig()
        for index, (name, values) in enumerate(features.items()):
            file_name = f"features{index}.tsv"
            np.savetxt(self.directory / file_name, values, "%.4g", delimiter="\t")
            config.embeddings.add(tensor_name=name, tensor_path=file_name, metadata_path="labels.tsv")
        projector.visualize_embeddings(str(self.directory), config)

    def write_graph(self, graph: tf.Graph) -> None:
        """Write a TensorFlow graph."""
        with self._open_writer():
            tf.summary.graph(graph)

    def write_results(
        self,
        levels: Mapping[str, ClassificationResult],
        class_names: Sequence[str],
        metrics: Mapping[str, Any],
        settings: Mapping[str, Any],
    ) -> None:
        """Write a run's ROC curves, confusion matrices, metrics and settings."""
        self.write_figure("held_out/roc", plots.plot_roc(levels, class_names))
        for level, result in levels.items():
            self.write_figure(f"held_out/confusion_{level}", plots.plot_confusion(result, class_names, level))
        scores = {f"held_out_{level}/{m}": metrics[level][m]["value"] for level in levels for m in METRICS}
        self.write_trial("held-out", settings, scores)

    def write_trial(self, name: str, settings: Mapping[str, Any], scores: Mapping[str, float | None]) -> None:
        """Write a row of the HParams tab."""
        from tensorboard.plugins.hparams import api as hparams

        with self._open_writer(name):
            hparams.hparams(dict(settings))
            for tag, value in scores.items():
                if value is not None:
                    tf.summary.scalar(tag, value)
