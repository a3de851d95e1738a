"""The listener's C-STORE service class user, which sends results to the destination."""

import enum
import ssl
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pydicom
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.pdu import A_ASSOCIATE_RJ
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from mammo_tf.errors import ImageError, MammoError
from mammo_tf.pacs.peers import Destination
from mammo_tf.reading.reader import wrap_decoder_errors

_RESULT_CLASSES = (
    uid.MammographyCADSRStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.SecondaryCaptureImageStorage,
)
_ALREADY_STORED = 0x0111
# PS3.4 table B.2-1: the data set does not match its class (A9xx), or cannot be understood (Cxxx).
_PERMANENT_RANGES = (range(0xA900, 0xAA00), range(0xC000, 0xD000))
# PS3.7 annex C: invalid attribute value or instance, no such class, class-instance conflict, missing
# attribute or value, class not supported, not authorized, unrecognized operation and mistyped argument.
_PERMANENT_STATUSES = {0x0106, 0x0117, 0x0118, 0x0119, 0x0120, 0x0121, 0x0122, 0x0124, 0x0211, 0x0212}
_CONNECT_TIMEOUT_SECONDS, _DIMSE_TIMEOUT_SECONDS = 10, 60


class Outcome(enum.Enum):
    """The outcome of one C-STORE request."""

    STORED = enum.auto()
    PERMANENT_FAILURE = enum.auto()
    TEMPORARY_FAILURE = enum.auto()
    ABORTED = enum.auto()
    """The association ended, or timed out, before the response."""


class Attempt(NamedTuple):
    """The outcome of sending one file."""

    file: Path
    outcome: Outcome
    cause: str = ""


def classify_status(status: int) -> Outcome:
    """Return the outcome for a C-STORE status. An unknown failure is temporary, so that no result is lost."""
    if status == _ALREADY_STORED or code_to_category(status) in (STATUS_SUCCESS, STATUS_WARNING):
        return Outcome.STORED
    if status in _PERMANENT_STATUSES or any(status in statuses for statuses in _PERMANENT_RANGES):
        return Outcome.PERMANENT_FAILURE
    return Outcome.TEMPORARY_FAILURE


@dataclass(frozen=True)
class Sender:
    """Sends result objects to `destination` with the calling AE title `title`."""

    title: str
    destination: Destination
    tls: ssl.SSLContext | None

    def send(self, files: Sequence[Path]) -> Iterator[Attempt]:
        """Send each of `files` once. After an abort, the next file gets a new association.

        Raises:
            MammoError: If no association can be established.
        """
        association = None
        try:
            for file in files:
                association = association or self._open_association()
                attempt = self._store_file(association, file)
                if attempt.outcome is Outcome.ABORTED:
                    association.abort()
                    association = None
                yield attempt
        finally:
            if association:
                association.release()

    def _open_association(self) -> Association:
        entity, (title, host, port) = AE(self.title), self.destination
        entity.connection_timeout, entity.dimse_timeout = _CONNECT_TIMEOUT_SECONDS, _DIMSE_TIMEOUT_SECONDS
        for class_uid in _RESULT_CLASSES:
            entity.add_requested_context(class_uid, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
        received_pdus: list[Any] = []
        association = entity.associate(
            host,
            port,
            ae_title=title,
            tls_args=(self.tls, host) if self.tls else None,
            # `is_rejected` stays false if the connection closes before pynetdicom looks at the response.
            evt_handlers=[(evt.EVT_PDU_RECV, lambda event: received_pdus.append(event.pdu))],
        )
        if association.is_established:
            return association
        if not received_pdus:
            cause = f"does not respond{', or TLS failed' if self.tls else ''}"
        elif isinstance(received_pdus[0], A_ASSOCIATE_RJ):
            cause = f"rejects the association: {self._describe_rejection(received_pdus[0])}"
        elif association.rejected_contexts and not association.accepted_contexts:
            cause = "accepts none of the results' SOP classes"
        else:
            cause = "aborts the association"
        raise MammoError(f"{self.destination} {cause}")

    def _describe_rejection(self, rejection: A_ASSOCIATE_RJ) -> str:
        """Return the reason for `rejection`, from PS3.8 table 9-21."""
        called_title = self.destination.title
        source, reason = rejection.source or 0, rejection.reason_diagnostic or 0
        return {
            (1, 1): "it gives no reason",
            (1, 2): "it does not support the application context",
            (1, 3): f"it does not recognize the calling AE title {self.title!r}, which --ae-title sets",
            (1, 7): f"it does not recognize the called AE title {called_title!r}, which --send sets",
            (2, 1): "it gives no reason",
            (2, 2): "it does not support the protocol version",
            (3, 1): "it is congested",
            (3, 2): "it has reached its limit of associations",
        }.get((source, reason), f"source {source}, reason {reason}")

    def _store_file(self, association: Association, file: Path) -> Attempt:
        try:
            with wrap_decoder_errors():
                dicom = pydicom.dcmread(file)
                class_uid = dicom.SOPClassUID
        except ImageError as error:
            is_temporary = isinstance(error.__cause__, OSError) and file.exists()
            outcome = Outcome.TEMPORARY_FAILURE if is_temporary else Outcome.PERMANENT_FAILURE
            return Attempt(file, outcome, f"{file.name} {error}")
        if class_uid not in {context.abstract_syntax for context in association.accepted_contexts}:
            return Attempt(file, Outcome.PERMANENT_FAILURE, f"{self.destination} rejects {class_uid.name}")
        status = association.send_c_store(dicom).get("Status") if association.is_established else None
        if status is None:
            cause = f"{self.destination} aborted or timed out on {class_uid.name}"
            return Attempt(file, Outcome.ABORTED, cause)
        cause = f"{self.destination} refused {class_uid.name} with the status {status:04X}"
        outcome = classify_status(status)
        return Attempt(file, outcome, "" if outcome is Outcome.STORED else cause)
