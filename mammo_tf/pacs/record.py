"""The spool's persistent state for a study: its scored views and the delivery status of its results.

A record stores no patient name or birth date, only digests keyed with the spool's secret.
"""

import hmac
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mammo_tf.cohort.cases import Case
from mammo_tf.files import open_private_file
from mammo_tf.inference.predictions import ModelDescription, Prediction
from mammo_tf.pacs.results import ResultId
from mammo_tf.pacs.sources import SourceImage
from mammo_tf.reading.patient_identity import PatientIdentity

RECORD_NAME = "record.json"


def compute_keyed_digest(secret: bytes, text: str) -> str:
    """Return the HMAC-SHA256 of `text` under `secret`, or an empty string if `text` is empty."""
    return text and hmac.digest(secret, text.encode(errors="backslashreplace"), "sha256").hex()


@dataclass
class StoredView:
    """A received image and its prediction. The pixel identity is keyed, as result UIDs derive from it."""

    case: Case
    prediction: Prediction
    source: SourceImage
    model: ModelDescription
    patient: PatientIdentity
    attributes_digest: str
    """The keyed digest of the patient and study attributes that results copy."""

    @property
    def is_scored(self) -> bool:
        """Whether the model scored the image."""
        return self.case.status == "used"


@dataclass
class Delivery:
    """The state of each object of the latest result, by file name."""

    pending: dict[str, int] = field(default_factory=dict)
    """The abort count of each object that has not been sent yet."""
    stored: list[str] = field(default_factory=list)
    given_up: list[str] = field(default_factory=list)


@dataclass(eq=False)
class PatientExam:
    """Views with consistent patient identities, and their latest result."""

    views: list[StoredView] = field(default_factory=list)
    result: ResultId | None = None
    fingerprint: str = ""
    """The keyed digest of the inputs of `result`."""
    replaced: dict[str, ResultId] = field(default_factory=dict)
    """A snapshot of `at_destination` from when `result` was created."""
    at_destination: dict[str, ResultId] = field(default_factory=dict)
    """The latest result stored at the destination, by object kind."""
    delivery: Delivery = field(default_factory=Delivery)


class Record(BaseModel, arbitrary_types_allowed=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """The exams of one Patient ID and Study Instance UID: one, unless patient identities conflict."""

    format: Literal[2] = 2
    destination: str = ""
    exams: list[PatientExam] = []
    scored_images: list[str] = []
    """The names of the received files that were scored last, and may be deleted."""
    expired_key: str = ""
    """The key of the latest result in a record of this study that has expired."""

    def set_destination(self, destination: str) -> None:
        """Set `destination`. If it changes, clear each exam's `fingerprint` and `at_destination`."""
        if destination != self.destination:
            self.destination = destination
            for exam in self.exams:
                exam.fingerprint, exam.at_destination = "", {}

    def save(self, exam_directory: Path) -> None:
        """Replace the record in `exam_directory` atomically."""
        with open_private_file(exam_directory / RECORD_NAME) as stream:
            stream.write(self.model_dump_json().encode())
