"""Migration of an exam directory from spool format 1. Received images need no conversion."""

import json
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from mammo_tf.evaluation.levels import ViewRule
from mammo_tf.inference.exam_results import ViewResult
from mammo_tf.inference.predictions import UNCALIBRATED_NOTE, ModelDescription
from mammo_tf.pacs.record import RECORD_NAME, Delivery, PatientExam, Record, StoredView, compute_keyed_digest
from mammo_tf.pacs.results import ResultId
from mammo_tf.pacs.sources import SourceImage
from mammo_tf.reading.patient_identity import PatientIdentity

FORMAT_1_OUTBOX = "next-record.json"
"""The record of a result that awaits delivery. It is one result ahead of the other record."""


class _Format1Record(BaseModel, arbitrary_types_allowed=True, val_json_bytes="base64"):
    model_digest: str = ""
    destination: str = ""
    result: ResultId | None = None
    views: list[tuple[ViewResult, SourceImage]] = []
    images: list[str] = []


def migrate_exam(exam_directory: Path, secret: bytes) -> None:
    """Rewrite any format 1 records in `exam_directory`. Raise a ValueError if one is damaged."""
    record_path, outbox_path = exam_directory / RECORD_NAME, exam_directory / FORMAT_1_OUTBOX
    if record_path.exists() and json.loads(record_path.read_bytes()).get("format") != 1:
        outbox_path.unlink(missing_ok=True)  # a crash interrupted the migration before its last step
        return
    paths = filter(Path.exists, (record_path, outbox_path))
    if not (records := [_Format1Record.model_validate_json(path.read_bytes()) for path in paths]):
        return
    latest = records[-1]
    views = [_convert_view(view, source, secret) for view, source in latest.views if view.case.shows_breast]
    exam = PatientExam(views, latest.result)
    for record in records:
        if record.result and record.destination == latest.destination:
            exam.delivery = Delivery()
            for kind in ("SR", "PR", "SC"):
                name = f"mammo-tf-{kind}-{record.result.derive_uid(kind)}.dcm"
                if (exam_directory / name).exists():
                    exam.delivery.pending[name] = 0
                else:
                    exam.delivery.stored.append(name)
                    exam.at_destination[kind] = record.result
    Record(destination=latest.destination, exams=[exam], scored_images=latest.images).save(exam_directory)
    outbox_path.unlink(missing_ok=True)


def _convert_view(view: ViewResult, source: SourceImage, secret: bytes) -> StoredView:
    """Convert `view`. Thresholds in format 1, if fitted, were fitted to the mean of the views.

    Its `picture` field is not read, as format 1 does not record Burned In Annotation.
    """
    case, prediction = view
    model = ModelDescription(
        "of an earlier result",
        prediction.model_digest[:12] or "unknown",
        prediction.model_digest,
        tuple(prediction.probabilities),
        prediction.ordered,
        prediction.thresholds.get("patient"),
        prediction.calibration_note,
        has_findings=True,
    )
    view_rule: ViewRule = "maximum" if prediction.calibration_note == UNCALIBRATED_NOTE else "mean"
    identity = compute_keyed_digest(secret, prediction.identity)
    prediction = replace(prediction, view_rule=view_rule, identity=identity)
    return StoredView(case, prediction, source, model, PatientIdentity(), attributes_digest="")
