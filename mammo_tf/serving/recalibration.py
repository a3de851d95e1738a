"""Re-export of a model with recalibrated probabilities and thresholds."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from mammo_tf.classifiers.findings import DEFAULT_FINDING_THRESHOLD
from mammo_tf.evaluation.calibration import TemperatureScaling
from mammo_tf.evaluation.metrics import MIN_PROBABILITY
from mammo_tf.framework import tf
from mammo_tf.serving.export import DecisionRule, OutputTensors, save_signatures
from mammo_tf.serving.versions import EXAMPLE_FILE


@dataclass(frozen=True)
class Recalibration:
    """A transform of a model's outputs. It wraps the whole graph, so it supports exports of any release."""

    rule: DecisionRule
    scaling: TemperatureScaling
    finding_threshold: float | None
    scales_findings: bool
    """Whether finding scores share the image score's scale, and must therefore be scaled too."""

    def save(self, version: Path, output_directory: Path) -> None:
        """Write a recalibrated copy of `version` to `output_directory`, without a model card."""
        model = tf.saved_model.load(str(version))

        def from_png(image: tf.Tensor, pixel_spacing_mm: tf.Tensor) -> OutputTensors:
            return self(model.signatures["serving_default"](image=image, pixel_spacing_mm=pixel_spacing_mm))

        def from_raw(pixels: tf.Tensor, shape: tf.Tensor, pixel_spacing_mm: tf.Tensor) -> OutputTensors:
            signature = model.signatures["raw"]
            return self(signature(pixels=pixels, shape=shape, pixel_spacing_mm=pixel_spacing_mm))

        save_signatures(output_directory, from_png, from_raw, self.rule)
        assets = Path(EXAMPLE_FILE).parent
        shutil.copytree(version / assets, output_directory / assets, copy_function=shutil.copyfile)

    def _scale_probabilities(self, probabilities: tf.Tensor) -> tf.Tensor:
        log_probabilities = tf.math.log(tf.maximum(tf.cast(probabilities, tf.float64), MIN_PROBABILITY))
        return tf.nn.softmax(log_probabilities * self.scaling.slope + self.scaling.biases)

    def __call__(self, outputs: OutputTensors) -> OutputTensors:
        """Return the recalibrated `outputs` of a batch."""
        outputs = outputs | {"probabilities": self._scale_probabilities(outputs["probabilities"])}
        if "finding_threshold" in outputs:
            value = DEFAULT_FINDING_THRESHOLD if self.finding_threshold is None else self.finding_threshold
            outputs["finding_threshold"] = tf.fill(tf.shape(outputs["finding_threshold"]), value)
        if self.scales_findings:
            scores = outputs["finding_scores"]
            scaled_scores = self._scale_probabilities(tf.stack([1 - scores, scores], -1))[..., 1]
            outputs["finding_scores"] = tf.where(scores > 0, tf.cast(scaled_scores, tf.float32), 0.0)
        return self.rule.add_decisions(outputs)
