"""One incoming connection: its AE titles, and a log line if it does not end in a release.

pynetdicom has no events for a failed read or an undecodable PDU, and reports both only to its own log, which
quotes data sets. `Connection` therefore wraps the two methods concerned.
"""

import re
import ssl
from collections.abc import Callable
from typing import Any

from pynetdicom import evt
from pynetdicom.events import Event
from pynetdicom.pdu import A_ABORT_RQ, A_ASSOCIATE_RJ, A_RELEASE_RP

from mammo_tf.pacs.service_log import log_line

# PS3.8 table 9-21: result, source and reason.
CALLING_TITLE_NOT_RECOGNIZED, _CALLED_TITLE_NOT_RECOGNIZED = (1, 1, 3), (1, 1, 7)
# PS3.8 table 9-11
_ASSOCIATE_REQUEST_TYPE = 1
_TITLE_FIELDS = {
    "called": (slice(10, 26), _CALLED_TITLE_NOT_RECOGNIZED),
    "calling": (slice(26, 42), CALLING_TITLE_NOT_RECOGNIZED),
}
_VALID_TITLE = re.compile(rb"[ -\[\]-~]+")
_MAX_CAUSE_LENGTH = 300


class Connection:
    """Observes an association from before its thread starts, and logs at most one cause of failure.

    Args:
        association: The acceptor's association, as EVT_CONN_OPEN gives it.
        timeout_seconds: The timeout of each socket operation.
        on_close: Called once the association's thread has ended.
    """

    def __init__(self, association: Any, timeout_seconds: float, on_close: Callable[[], None]) -> None:
        self._association, self._on_close = association, on_close
        self.peer: str = association.requestor.address
        self._title_rejection: tuple[tuple[int, int, int], str] | None = None
        self._logged_messages: set[str] = set()
        self._has_received = self._has_outcome = False
        dul = association.dul
        dul.socket.socket.settimeout(timeout_seconds)
        self._original_receive, dul.socket.recv = dul.socket.recv, self._receive
        self._original_decode, dul._decode_pdu = dul._decode_pdu, self._decode_pdu
        self._original_run, association.run = association.run, self._run
        association.bind(evt.EVT_PDU_SENT, self._handle_sent_pdu)
        association.bind(evt.EVT_DIMSE_RECV, self._validate_message)
        association.bind(evt.EVT_FSM_TRANSITION, self._handle_transition)

    def log_once(self, message: str) -> None:
        """Log `message` unless it has been logged for this connection."""
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            log_line(message)

    def log_failure(self, verb: str, cause: str) -> None:
        """Log why the association failed, unless an earlier cause was logged or it was released."""
        if not self._has_outcome:
            self._has_outcome = True
            log_line(f"{verb} the association from {self.peer}: {cause[:_MAX_CAUSE_LENGTH]}.")

    def reject(self, codes: tuple[int, int, int], cause: str) -> None:
        """Send an A-ASSOCIATE-RJ with `codes`, which are its result, source and reason."""
        self.log_failure("Rejected", cause)
        self._association.acse.send_reject(*codes)
        self._association.kill()

    def reject_invalid_title(self) -> bool:
        """Reject the association if one of its AE titles is invalid, and return whether it was rejected."""
        if self._title_rejection:
            self.reject(*self._title_rejection)
        return self._title_rejection is not None

    def _run(self) -> None:
        try:
            self._original_run()
        finally:
            if self._has_received:
                self.log_failure("Lost", "the caller sent data that could not be processed")
            self._on_close()

    def _receive(self, byte_count: int) -> bytearray:
        try:
            data: bytearray = self._original_receive(byte_count)
        except ssl.SSLError as error:
            self.log_failure("Lost", f"TLS failed ({error.reason or type(error).__name__})")
            raise
        except OSError as error:
            self.log_failure("Lost", f"the connection failed ({error.strerror or error})")
            raise
        self._has_received |= bool(data)
        return data

    def _decode_pdu(self, encoded: bytearray) -> Any:
        if encoded[0] == _ASSOCIATE_REQUEST_TYPE and len(encoded) >= _TITLE_FIELDS["calling"][0].stop:
            self._normalize_titles(encoded)
        try:
            pdu, event = self._original_decode(encoded)
            if encoded[0] == _ASSOCIATE_REQUEST_TYPE:
                pdu.to_primitive()  # if this raised in the state machine, no A-ABORT would be sent
        except Exception as error:
            self.log_failure("Aborted", f"a PDU is malformed ({str(error) or type(error).__name__})")
            raise
        if isinstance(pdu, A_ABORT_RQ):
            self.log_failure("Lost", "the caller sent an A-ABORT")
        return pdu, event

    def _normalize_titles(self, request: bytearray) -> None:
        """Replace NUL padding with spaces, and an invalid title with one that pynetdicom can decode."""
        for role, (field, codes) in _TITLE_FIELDS.items():
            title = bytes(request[field]).strip(b"\0 ")
            if not _VALID_TITLE.fullmatch(title):
                cause = f"{title.decode('latin-1')!a} has an invalid character" if title else "is blank"
                self._title_rejection, title = (codes, f"the {role} AE title {cause}"), b"INVALID"
            elif role == "calling":
                self.peer = f"{title.decode()!r} at {self._association.requestor.address}"
            request[field] = title.ljust(field.stop - field.start)

    def _validate_message(self, event: Event) -> None:
        message: Any = event.message
        try:
            message.message_to_primitive()
        except Exception as error:  # a command set holds UIDs and AE titles, but no patient's name
            self.log_failure("Aborted", f"a command is malformed ({error})")
        if message.context_id not in {context.context_id for context in self._association.accepted_contexts}:
            self.log_failure("Aborted", f"presentation context {message.context_id} was not accepted")

    def _handle_sent_pdu(self, event: Event) -> None:
        if isinstance(event.pdu, A_RELEASE_RP):
            self._has_outcome = True
        elif isinstance(event.pdu, A_ASSOCIATE_RJ):
            self.log_failure("Rejected", event.pdu.reason_str.lower())
        elif isinstance(event.pdu, A_ABORT_RQ) and self._association.dul.idle_timer_expired():
            self.log_failure("Aborted", f"it was idle for {self._association.network_timeout:g} seconds")
        elif isinstance(event.pdu, A_ABORT_RQ):
            self.log_failure("Aborted", "the caller sent data that is not a valid PDU or request")

    def _handle_transition(self, event: Any) -> None:
        """Log timeouts and disconnects. State and event names are those of PS3.8 table 9-10."""
        if event.fsm_event == "Evt18":
            self.log_failure("Closed", "no request arrived before the timeout")
        elif event.fsm_event == "Evt17" and self._has_received:  # a port probe sends no data
            self.log_failure("Lost", "the caller closed the connection without a release")
        if event.next_state == "Sta1" and self._association.requestor.primitive is None:
            # Otherwise the thread waits for a request until its timeout, and counts against the limit.
            self._association.dul.to_user_queue.put(None)
