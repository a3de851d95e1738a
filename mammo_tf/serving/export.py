"""SavedModel export: request validation, preprocessing and the classifier in one graph."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import imagecodecs

from mammo_tf.classifiers.classifier import Classifier
from mammo_tf.classifiers.findings import KINDS, align_finding_threshold
from mammo_tf.config.settings import ViewSettings
from mammo_tf.evaluation.levels import DEFAULT_THRESHOLD, DEFAULT_VIEW_RULE, LEVELS
from mammo_tf.framework import tf
from mammo_tf.labels.classes import Classes
from mammo_tf.models.novelty import NoveltyDetector
from mammo_tf.phantoms.breast import TWELVE_BIT_WHITE, crop_tissue, make_phantom
from mammo_tf.phantoms.dataset import to_dicom
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.reading.reader import read_mammogram
from mammo_tf.serving import decoding, protocol
from mammo_tf.serving.apis import apis
from mammo_tf.serving.display import build_display_outputs
from mammo_tf.serving.versions import EXAMPLE_FILE, GRAPH_FILE, WARM_UP_FILE
from mammo_tf.serving.wire import encode_predict_request
from mammo_tf.transforms.clusters import MAX_SPACING_MM
from mammo_tf.transforms.content import check_image
from mammo_tf.transforms.model_input import ModelInput, to_network_input
from mammo_tf.transforms.morphology import share_graph

# isort: split
from tensorflow.core.protobuf import saved_model_pb2

OutputTensors = dict[str, tf.Tensor]
# The name prefix of each group of large outputs, and the signatures that have them, by base signature.
_OPTIONAL_OUTPUTS = {
    "display_": {"raw": protocol.DISPLAY_SIGNATURE},
    "heatmap": {"serving_default": "heatmap", "raw": protocol.HEATMAP_SIGNATURE},
}


@dataclass(frozen=True)
class DecisionRule:
    """Maps probabilities to a class as the evaluation does, and states how in the metadata outputs."""

    classes: Classes
    thresholds: Mapping[str, float]
    digest: str
    calibrated: bool = True
    probabilities_fitted: bool | None = None
    """Whether the probabilities were ever fitted to a cohort. Only recalibrated versions output it."""

    @property
    def uses_thresholds(self) -> bool:
        """Whether the thresholds decide, rather than the most probable class."""
        return bool(self.thresholds) or len(self.classes.names) == 2

    def build_metadata(self, batch_size: tf.Tensor, **flags: bool) -> OutputTensors:
        """Return the constant outputs and `flags`, repeated `batch_size` times."""
        values = flags | {
            "classes": list(self.classes.names),
            "thresholds": [self.thresholds.get(level, DEFAULT_THRESHOLD) for level in LEVELS],
            "uses_thresholds": self.uses_thresholds,
            "ordered": self.classes.ordered,
            "calibrated": self.calibrated,
            "probabilities_fitted": self.probabilities_fitted,
            "model_digest": self.digest,
            "view_rule": DEFAULT_VIEW_RULE,
        }
        rows = {name: tf.constant([value]) for name, value in values.items() if value is not None}
        return {name: tf.tile(row, [batch_size, 1][: row.shape.rank]) for name, row in rows.items()}

    def add_decisions(self, outputs: OutputTensors) -> OutputTensors:
        """Return a batch's `outputs` with the predicted classes, finding thresholds and metadata."""
        probabilities, last_index = outputs["probabilities"], len(self.classes.names) - 1
        if self.uses_thresholds:
            is_severe = probabilities[:, last_index] >= self.thresholds.get("image", DEFAULT_THRESHOLD)
            indices = tf.where(is_severe, last_index, tf.argmax(probabilities[:, :last_index], 1, tf.int32))
        else:
            indices = tf.argmax(probabilities, 1)
        return outputs | {
            "probabilities": tf.cast(probabilities, tf.float32),
            "prediction": tf.gather(list(self.classes.names), indices),
            **self.build_metadata(tf.shape(probabilities)[0]),
            **align_finding_threshold(outputs, self.thresholds, ordered=self.classes.ordered),
        }


def save_model(
    directory: Path,
    *,
    preprocess: Callable[..., ModelInput],
    classifier: Classifier,
    classes: Classes,
    view: ViewSettings,
    novelty: NoveltyDetector | None,
    digest: str,
    calibrated: bool = True,
    crops_only: bool = False,
) -> tf.Graph:
    """Write the SavedModel to `directory`, and return the graph that scores one image.

    `digest` uniquely identifies the model. `calibrated` is whether its probabilities and thresholds were
    fitted to the user's cohort. With `crops_only`, the model rejects whole mammograms.
    """
    # Traced separately from preprocessing, or TensorFlow does not fold batch normalization into convolutions.
    embed, classify = share_graph()(classifier.embedder), share_graph()(classifier.__call__)
    rule = DecisionRule(classes, classifier.thresholds, digest, calibrated)

    # One function, so that all signatures share weights and the network and cluster detector run in parallel.
    @share_graph(tf.TensorSpec([None, None], tf.uint16), tf.TensorSpec([]))
    def score_image(pixels: tf.Tensor, spacing: tf.Tensor) -> OutputTensors:
        image = check_image(pixels)
        model_input = decoding.check_content(preprocess(pixels, spacing, image=image), crops_only=crops_only)
        inputs = tf.nest.map_structure(lambda part: part[None], model_input)
        metadata = {"found": inputs.found, "box": inputs.box, "spacing_mm": inputs.spacing_mm}
        metadata |= {"inverted": inputs.content.inverted, "implant": inputs.content.implant}
        if view.region != "crop":
            metadata["too_coarse"] = inputs.spacing_mm > MAX_SPACING_MM
            is_used = (spacing > 0) & (inputs.spacing_mm > 0)
            metadata["spacing_replaced"] = is_used & (inputs.spacing_mm != spacing)
            metadata["metal"] = inputs.content.hidden_fraction > 0
        if novelty:
            metadata["unfamiliar"] = inputs.found & novelty(to_network_input(inputs.pixels))
        outputs = classify(inputs, embed(to_network_input(inputs.pixels))) | metadata
        return {key: value[0] for key, value in outputs.items()} | build_display_outputs(pixels, image)

    def score_batch(decode: Callable[[tf.Tensor], tf.Tensor], spacing: tf.Tensor) -> OutputTensors:
        templates = score_image.get_concrete_function().structured_outputs
        specs = {key: tf.TensorSpec(tensor.shape, tensor.dtype) for key, tensor in templates.items()}
        # One image at a time, so that peak memory is that of the largest image. Strings are created
        # outside the loop, as inside it they fail on TensorFlow Serving's GPU image.
        outputs: OutputTensors = tf.map_fn(
            lambda index: score_image(decode(index), spacing[index]),
            tf.range(tf.size(spacing)),
            fn_output_signature=specs,
            parallel_iterations=1,
        )
        spacing_mm = outputs.pop("spacing_mm")
        if "finding_kinds" in outputs:
            outputs["finding_kinds"] = tf.gather(["", *KINDS], outputs["finding_kinds"])
        if view.detects_region:
            outputs |= {"spacing_mm": spacing_mm, "spacing_estimated": spacing_mm != spacing}
        return rule.add_decisions(outputs)

    def from_png(image: tf.Tensor, pixel_spacing_mm: tf.Tensor) -> OutputTensors:
        images = decoding.check_batch(image, pixel_spacing_mm)
        return score_batch(lambda index: decoding.decode_png(images[index]), pixel_spacing_mm)

    def from_raw(pixels: tf.Tensor, shape: tf.Tensor, pixel_spacing_mm: tf.Tensor) -> OutputTensors:
        images = decoding.check_batch(pixels, pixel_spacing_mm, shape)
        return score_batch(lambda index: decoding.decode_raw(images[index], shape[index]), pixel_spacing_mm)

    save_signatures(directory, from_png, from_raw, rule)
    _write_warm_up(directory, _write_example(directory / EXAMPLE_FILE, crop=crops_only))
    return score_image.get_concrete_function().graph


def save_signatures(
    directory: Path,
    from_png: Callable[..., OutputTensors],
    from_raw: Callable[..., OutputTensors],
    rule: DecisionRule,
) -> None:
    """Save `from_png`, `from_raw` and the metadata of `rule`. Parameter names become the input names."""
    strings, floats = tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.float32)

    def trace(function: Callable[..., OutputTensors], *specs: tf.TensorSpec) -> Any:
        # A concrete function, or `tf.saved_model.save` traces it and every function that it calls again.
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    traced = trace(from_raw, strings, tf.TensorSpec([None, 2], tf.int32), floats)
    flags = {flag: name in traced.structured_outputs for flag, name in protocol.CAPABILITY_OUTPUTS.items()}
    signatures = {
        "serving_default": trace(from_png, strings, floats),
        "raw": traced,
        protocol.METADATA_SIGNATURE: trace(
            lambda batch: rule.build_metadata(tf.size(batch), **flags), floats
        ),
    }
    # Track only captured variables. The others became constants, and would be stored twice.
    module, captured_ids = tf.Module(), set(map(id, traced.captured_inputs))
    module.weights = [variable for variable in traced.variables if id(variable.handle) in captured_ids]
    options = tf.saved_model.SaveOptions(namespace_whitelist=[], experimental_custom_gradients=False)
    tf.saved_model.save(module, str(directory), signatures=signatures, options=options)
    saved = saved_model_pb2.SavedModel.FromString((directory / GRAPH_FILE).read_bytes())
    for prefix, derived_names in _OPTIONAL_OUTPUTS.items():
        _split_signatures(saved.meta_graphs[0].signature_def, prefix, derived_names)
    _optimise_once(saved.meta_graphs[0].graph_def)
    (directory / GRAPH_FILE).write_bytes(saved.SerializeToString())


def _split_signatures(signatures: Any, prefix: str, derived_names: Mapping[str, str]) -> None:
    """Move the outputs with `prefix` to derived signatures. Those share nodes, to keep the graph small."""
    for base_name in ("serving_default", "raw"):
        names = [name for name in signatures[base_name].outputs if name.startswith(prefix)]
        if names and base_name in derived_names:
            signatures[derived_names[base_name]].CopyFrom(signatures[base_name])
        for name in names:
            del signatures[base_name].outputs[name]


def _optimise_once(graph: tf.compat.v1.GraphDef) -> None:
    """Limit Grappler to one iteration of the useful passes. The others only delay the first response."""
    for node in itertools.chain(graph.node, *(function.node_def for function in graph.library.function)):
        if node.op.endswith("PartitionedCall"):
            config = tf.compat.v1.ConfigProto.FromString(node.attr["config_proto"].s)
            options = config.graph_options.rewrite_options
            options.meta_optimizer_iterations, options.disable_tfg_optimizer = options.ONE, True
            options.arithmetic_optimization = options.common_subgraph_elimination = options.OFF
            options.loop_optimization = options.shape_optimization = options.OFF
            options.memory_optimization = options.NO_MEM_OPT
            node.attr["config_proto"].s = config.SerializeToString()


def _write_example(path: Path, *, crop: bool) -> Mammogram:
    """Write an inverted and windowed phantom to `path`, to expose clients that skip either transform."""
    phantom = make_phantom(0, mass=True, cluster=True, rows=720, height_mm=144)
    pixels = crop_tissue(phantom) if crop else phantom.pixels
    dicom = to_dicom(replace(phantom, pixels=TWELVE_BIT_WHITE - pixels), path.name)
    dicom.PhotometricInterpretation, dicom.WindowCenter, dicom.WindowWidth = "MONOCHROME1", 2300, 3500
    path.parent.mkdir()
    dicom.save_as(path, enforce_file_format=True)
    return read_mammogram(path)


def _write_warm_up(directory: Path, example: Mammogram) -> None:
    png_path = (directory / EXAMPLE_FILE).with_suffix(".png")
    png_path.write_bytes(imagecodecs.png_encode(example.pixels))
    raw = protocol.build_raw_inputs(example.pixels, example.spacing_mm)
    png = {"image": [png_path.read_bytes()], "pixel_spacing_mm": raw["pixel_spacing_mm"]}
    with tf.io.TFRecordWriter(str(directory / WARM_UP_FILE)) as records:
        for signature, inputs in (("serving_default", png), ("raw", raw)):
            log = apis.prediction_log_pb2.PredictionLog()
            log.predict_log.request.ParseFromString(encode_predict_request("", signature, inputs))
            records.write(log.SerializeToString())
