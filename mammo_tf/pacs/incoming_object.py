"""Streaming of one C-STORE data set to the spool. Pixel data that will not be scored is discarded."""

import contextlib
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydicom import uid
from pydicom.filereader import read_partial
from pynetdicom.dsutils import create_file_meta, encode_file_meta
from typing_extensions import override

from mammo_tf.errors import ImageError, NonBreastImageError
from mammo_tf.pacs.sources import SOURCE_CLASSES, SourceImage, describe_source
from mammo_tf.pacs.spool import Spool
from mammo_tf.reading.functional_groups import flatten_functional_groups
from mammo_tf.reading.header import Header, parse_dicom_header
from mammo_tf.reading.mammogram import MAX_FILE_BYTES
from mammo_tf.reading.reader import wrap_decoder_errors
from mammo_tf.reading.workers import get_reader_pool

# The creator of the private block in which Hologic stores slices. Only bulk data follows it.
_LAST_HEADER_TAG = 0x7E010010
_UNDEFINED_LENGTH = 0xFFFFFFFF
_FIRST_INSPECTION_BYTES, _INFLATED_CHUNK_BYTES = 2**21, 2**20


class Inspection(NamedTuple):
    """The header of a file that may still be arriving."""

    header: Header
    source: SourceImage | ImageError
    header_bytes: int
    """The offset of the first element that was not read."""
    is_complete: bool
    """Whether the file reaches the end of the header."""


def inspect_file(path: Path) -> Inspection:
    """Read the header of `path` without any bulk data. Raises an ImageError if it cannot be parsed."""
    with wrap_decoder_errors(), path.open("rb") as file:
        file_bytes, is_complete = path.stat().st_size, False

        def should_stop(tag: int, _vr: str | None, length: int) -> bool:
            nonlocal is_complete
            is_complete = tag > _LAST_HEADER_TAG
            return is_complete or (length != _UNDEFINED_LENGTH and file.tell() + length > file_bytes)

        dicom = read_partial(file, should_stop, defer_size="64 KB")
        header_bytes, dicom = file.tell(), flatten_functional_groups(dicom)  # type: ignore[assignment]
        header = parse_dicom_header(dicom)
        try:
            return Inspection(header, describe_source(dicom), header_bytes, is_complete)
        except ImageError as error:
            return Inspection(header, error, header_bytes, is_complete)


class IncomingObject(io.BytesIO):
    """Replaces the buffer in which pynetdicom would collect a whole data set. The buffer stays empty.

    After `finish`, the first of `error`, `discard_reason` and `inspection` that is set gives the outcome.
    """

    def __init__(self, spool: Spool, class_uid: str, transfer_syntax: str) -> None:
        super().__init__()
        self._spool, self._byte_count = spool, 0
        self._next_inspection_bytes = _FIRST_INSPECTION_BYTES
        self._file: BinaryIO | None = None
        self._is_writing = False
        is_deflated = transfer_syntax == uid.DeflatedExplicitVRLittleEndian
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS) if is_deflated else None
        self.path = spool.make_image_path()
        self.error: OSError | ImageError | None = None
        self.discard_reason = ""
        self.inspection: Inspection | None = None
        self.is_oversized = False
        if class_uid not in SOURCE_CLASSES:
            self.discard_reason = f"its class is {uid.UID(class_uid).name}"
            return
        file_meta = create_file_meta(
            sop_class_uid=uid.UID(class_uid),
            sop_instance_uid=uid.UID("0"),  # placeholder: only the data set's UID is read
            transfer_syntax=uid.ExplicitVRLittleEndian if is_deflated else uid.UID(transfer_syntax),
        )
        with self._record_errors():
            self.path.touch(0o600, exist_ok=False)
            self._file, self._is_writing = self.path.open("wb"), True
            self._file.write(bytes(128) + b"DICM" + encode_file_meta(file_meta))
            self._byte_count = self._file.tell()

    @override
    def write(self, data: Any) -> int:
        remainder = data
        with self._record_errors():
            while self._is_writing and remainder:
                inflater = self._inflater
                self._append(inflater.decompress(remainder, _INFLATED_CHUNK_BYTES) if inflater else remainder)
                remainder = inflater.unconsumed_tail if inflater else b""
        return len(data)

    def finish(self) -> None:
        """Inspect the object if it has not been inspected, then fsync and close its file."""
        with self._record_errors():
            if self._is_writing and self._inflater:
                self._append(self._inflater.flush())
            if self._is_writing and self.inspection is None:
                self._inspect(is_final=True)
            if self._file and not (self.error or self.discard_reason):
                self._file.flush()
                os.fsync(self._file.fileno())
                self._file.close()

    def remove(self) -> None:
        """Delete the file, unless it has been moved to an exam."""
        self._is_writing = False
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _record_errors(self) -> Iterator[None]:
        """Store exceptions in `error`. In pynetdicom's thread they would abort without a status."""
        try:
            yield
        except (OSError, ImageError, zlib.error) as error:
            self.error = ImageError("it cannot be inflated") if isinstance(error, zlib.error) else error
            self.remove()

    def _append(self, data: bytes) -> None:
        assert self._file
        self._spool.require_free_space(len(data))
        self._byte_count += self._file.write(data)
        if self._byte_count > MAX_FILE_BYTES:
            self._inspect(is_final=True)
            if self._is_writing:
                self.is_oversized = True
                self._drop_bulk_data()
        elif self.inspection is None and self._byte_count >= self._next_inspection_bytes:
            self._next_inspection_bytes = 2 * self._byte_count
            self._inspect(is_final=False)

    def _inspect(self, *, is_final: bool) -> None:
        assert self._file
        self._file.flush()
        inspection = get_reader_pool().call(inspect_file, self.path)
        if isinstance(inspection, ImageError):
            if is_final:
                raise inspection
        elif is_final or inspection.is_complete:
            self.inspection, error = inspection, inspection.header.error
            if isinstance(error, NonBreastImageError):
                self.discard_reason = f"it is {error}"
                self.remove()
            elif error:  # its result needs the header, as it may be the only image of a breast
                self._drop_bulk_data()

    def _drop_bulk_data(self) -> None:
        assert self._file and self.inspection
        self._is_writing = False
        self._file.truncate(self.inspection.header_bytes)
