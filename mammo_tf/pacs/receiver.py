"""The listener's C-ECHO and C-STORE service class provider."""

import io
import socket
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from pydicom import uid
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import SOPClassCommonExtendedNegotiation
from typing_extensions import override

from mammo_tf.errors import ExcludedImageError, ImageError, InputError, join_truncated
from mammo_tf.pacs.connection import CALLING_TITLE_NOT_RECOGNIZED, Connection
from mammo_tf.pacs.incoming_object import IncomingObject
from mammo_tf.pacs.peers import Caller, resolve_host
from mammo_tf.pacs.service_log import log_line
from mammo_tf.pacs.sources import SOURCE_CLASSES
from mammo_tf.pacs.spool import Spool
from mammo_tf.reading.dicom import TRANSFER_SYNTAXES

# PS3.4 table B.2-1
SUCCESS, OUT_OF_RESOURCES, DOES_NOT_MATCH_CLASS, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xA900, 0xC000
_C_STORE_REQUEST = 0x0001  # PS3.7 table E.1-1
_VERIFICATION, _STORAGE_SERVICE = uid.UID("1.2.840.10008.1.1"), uid.UID("1.2.840.10008.4.2")
_STORAGE_CLASSES = {context.abstract_syntax for context in AllStoragePresentationContexts}
_STORAGE_ROOT = "1.2.840.10008.5.1.4.1.1."  # also of retired classes, and of those newer than pynetdicom
_MAX_ASSOCIATIONS, _MAX_PDU_BYTES, _IDLE_TIMEOUT_SECONDS = 10, 2**20, 60


class ServerContext(ssl.SSLContext):
    """Defers the TLS handshake to the association's thread, so an idle caller cannot block the others."""

    @override
    def wrap_socket(self, sock: socket.socket, *_: Any, **__: Any) -> ssl.SSLSocket:
        return super().wrap_socket(sock, server_side=True, do_handshake_on_connect=False)


def validate_bind_host(host: str, callers: Sequence[Caller]) -> None:
    """Raise an InputError if `host` cannot be resolved, or is not loopback and `callers` is empty."""
    if not (addresses := resolve_host(host)):
        raise InputError(f"--host must be a local address, such as 127.0.0.1 or 0.0.0.0, got {host!r}.")
    if not (callers or all(address.is_loopback for address in addresses)):
        raise InputError(f"--host {host} is not loopback, so list the callers with --allow AE@HOST.")


class Receiver:
    """Stores images in `spool`, and calls `on_stored` with the exam directory of each.

    During the transfer of a large image, it calls `on_progress` with that directory.
    """

    def __init__(
        self,
        spool: Spool,
        on_stored: Callable[[Path], None],
        on_progress: Callable[[Path], None],
        *,
        address: tuple[str, int],
        title: str,
        callers: Sequence[Caller],
        tls: ssl.SSLContext | None,
    ) -> None:
        self.spool, self.callers, self.on_stored, self.on_progress = spool, callers, on_stored, on_progress
        self.handlers: set[_AssociationHandler] = set()
        self._entity = AE(title)
        self._entity.maximum_associations, self._entity.maximum_pdu_size = _MAX_ASSOCIATIONS, _MAX_PDU_BYTES
        self._entity.network_timeout = _IDLE_TIMEOUT_SECONDS
        self._entity.add_supported_context(_VERIFICATION)

        def open_connection(event: Event) -> None:
            # pynetdicom ignores a handler's exception, so no context is supported until negotiation.
            event.assoc.acceptor.supported_contexts = []
            self.handlers.add(_AssociationHandler(event.assoc, self))

        try:
            handlers: list[Any] = [(evt.EVT_CONN_OPEN, open_connection)]
            server: Any = self._entity.start_server(address, False, tls, handlers)
        except OSError as error:
            raise InputError(f"Cannot listen at {address[0]}:{address[1]}: {error.strerror}.") from None
        self.port: int = server.server_address[1]

    def stop(self) -> None:
        """Close the port and all associations."""
        for handler in self.handlers.copy():
            handler.connection.log_failure("Aborted", "the listener is stopping")
        self._entity.shutdown()


class _AssociationHandler:
    """Negotiates one association and handles its C-STORE requests."""

    def __init__(self, association: Any, receiver: Receiver) -> None:
        self._association, self._receiver, self._spool = association, receiver, receiver.spool
        self._pending_objects: set[IncomingObject] = set()
        self.connection = Connection(association, _IDLE_TIMEOUT_SECONDS, self._close)
        association.bind(evt.EVT_REQUESTED, self._negotiate_contexts)
        association.bind(evt.EVT_SOP_COMMON, _route_to_storage_service)
        association.bind(evt.EVT_PDU_RECV, self._redirect_data_set)
        association.bind(evt.EVT_C_STORE, self._handle_store)

    def _close(self) -> None:
        for incoming in self._pending_objects.copy():
            incoming.remove()
        self._receiver.handlers.discard(self)

    def _negotiate_contexts(self, _event: Event) -> None:
        """Reject an unknown caller, or accept each context's first usable syntax, to avoid a conversion."""
        requestor = self._association.requestor
        if self.connection.reject_invalid_title():
            return
        title, callers = requestor.primitive.calling_ae_title, self._receiver.callers
        if callers and not any(caller.matches(title, requestor.address) for caller in callers):
            self.connection.reject(CALLING_TITLE_NOT_RECOGNIZED, "--allow does not name this caller")
            return
        contexts = requestor.primitive.presentation_context_definition_list
        syntaxes: dict[str, list[str]] = {}
        for context in contexts:
            if syntax := _select_transfer_syntax(context.abstract_syntax, context.transfer_syntax):
                # pynetdicom has one preference order per class, so only the selected syntax is kept.
                context.transfer_syntax = [syntax]
                syntaxes.setdefault(context.abstract_syntax, []).append(syntax)
        self._association.acceptor.supported_contexts = [build_context(*pair) for pair in syntaxes.items()]
        if rejected := sorted({context.abstract_syntax for context in contexts} - syntaxes.keys()):
            causes = [c.name + " (no supported transfer syntax)" * _is_storage(c) for c in rejected]
            log_line(f"Refused SOP classes from {self.connection.peer}: {join_truncated(causes, 5)}.")

    def _open_incoming(self, class_uid: str, context_id: int, buffer: io.BytesIO) -> IncomingObject:
        contexts = {context.context_id: context for context in self._association.accepted_contexts}
        syntax = contexts[context_id].transfer_syntax[0] if context_id in contexts else ""
        # A request in a rejected context is aborted once it is complete, so its data is discarded.
        incoming = IncomingObject(self._spool, class_uid if syntax else "", syntax)
        self._pending_objects.add(incoming)
        incoming.write(buffer.getvalue())
        return incoming

    def _redirect_data_set(self, _event: Event) -> None:
        """Stream the data set to disk. Called before each PDU is appended, so at most one is in memory."""
        message = self._association.dimse.message
        if message is None:
            return
        if isinstance(message.data_set, IncomingObject):
            if inspection := message.data_set.inspection:
                header = inspection.header
                self._receiver.on_progress(self._spool.get_exam_path(header.patient_id, header.study_uid))
        elif message.command_set.get("CommandField") == _C_STORE_REQUEST:
            class_uid = str(message.command_set.get("AffectedSOPClassUID", ""))
            message.data_set = self._open_incoming(class_uid, message.context_id, message.data_set)

    def _handle_store(self, event: Event) -> int:
        request = cast(Any, event.request)
        if not isinstance(incoming := request.DataSet, IncomingObject):  # it came in its command's PDU
            incoming = self._open_incoming(request.AffectedSOPClassUID, event.context.context_id, incoming)
        try:
            incoming.finish()
            return self._add_to_spool(incoming)
        except OSError as error:
            return self._reject_object(OUT_OF_RESOURCES, error.strerror or str(error))
        except ImageError as error:
            return self._reject_object(CANNOT_UNDERSTAND, str(error))
        finally:
            incoming.remove()
            self._pending_objects.discard(incoming)

    def _add_to_spool(self, incoming: IncomingObject) -> int:
        if incoming.error:
            raise incoming.error
        if incoming.discard_reason:  # a PACS may forward a whole study, including CAD results
            return self._discard_object(incoming.discard_reason)
        assert incoming.inspection
        header, source, *_ = incoming.inspection
        if isinstance(source, ImageError):
            if isinstance(header.error, ExcludedImageError):
                return self._discard_object(f"it is {header.error}")
            return self._reject_object(DOES_NOT_MATCH_CLASS, str(source))
        exam_path = self._spool.get_exam_path(header.patient_id, source.study_uid)
        self._spool.add_image(incoming.path, exam_path, is_oversized=incoming.is_oversized)
        self._receiver.on_stored(exam_path)
        return SUCCESS

    def _discard_object(self, reason: str) -> int:
        peer = self.connection.peer
        self.connection.log_once(f"Discarded an object from {peer} with nothing to score: {reason}.")
        return SUCCESS

    def _reject_object(self, status: int, reason: str) -> int:
        log_line(f"Refused an object from {self.connection.peer} with the status {status:04X}: {reason}.")
        return status


def _is_storage(class_uid: str) -> bool:
    return class_uid in _STORAGE_CLASSES or class_uid.startswith(_STORAGE_ROOT)


def _select_transfer_syntax(class_uid: str, proposed: Sequence[str]) -> str | None:
    """Return the first usable syntax in `proposed`. Unscored classes are not parsed, so any is usable."""
    if class_uid in SOURCE_CLASSES:
        return next((syntax for syntax in proposed if syntax in TRANSFER_SYNTAXES), None)
    return next(iter(proposed), None) if class_uid == _VERIFICATION or _is_storage(class_uid) else None


def _route_to_storage_service(event: Event) -> dict[str, SOPClassCommonExtendedNegotiation]:
    """Map each storage class to the storage service, because pynetdicom aborts on an unknown class."""
    items = {}
    for context in event.assoc.acceptor.supported_contexts:
        if (class_uid := context.abstract_syntax) and _is_storage(class_uid):
            item = items[str(class_uid)] = SOPClassCommonExtendedNegotiation()
            item.sop_class_uid, item.service_class_uid = class_uid, _STORAGE_SERVICE
    return items
