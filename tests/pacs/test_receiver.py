import collections
import os
import shutil
import socket
import struct
import subprocess
import tracemalloc
from pathlib import Path

import pytest
from pydicom import Dataset, uid
from pynetdicom.dsutils import encode

from exams import find_items, get_score, save_images, wait_until
from mammo_tf.pacs.peers import Caller
from mammo_tf.reading.dicom import TRANSFER_SYNTAXES
from support import needs_program

from .harness import ECHO, MAMMOGRAM, get_description, make_image, request_association, send

ACCEPT, REJECT, DATA, ABORT = 2, 3, 4, 7
BULK_BYTES = 20 * 2**20


def encode_item(item_type, value):
    return struct.pack(">BxH", item_type, len(value)) + value


def encode_pdu(pdu_type, value):
    return struct.pack(">BxI", pdu_type, len(value)) + value


def encode_request(calling=b"MODALITY", called=b"MAMMO_TF", padding=b" ", class_uid=MAMMOGRAM, version=1):
    """Return an A-ASSOCIATE-RQ by PS3.8 9.3.2, with values that pynetdicom refuses to send."""
    syntaxes = encode_item(0x30, class_uid.encode()) + encode_item(0x40, uid.ImplicitVRLittleEndian.encode())
    user_information = encode_item(0x51, struct.pack(">I", 16384)) + encode_item(0x52, b"1.2.3")
    parts = [struct.pack(">H2x", version), called.ljust(16, padding), calling.ljust(16, padding), bytes(32)]
    parts += [encode_item(0x10, b"1.2.840.10008.3.1.1.1"), encode_item(0x20, b"\1\0\0\0" + syntaxes)]
    return encode_pdu(1, b"".join([*parts, encode_item(0x50, user_information)]))


def encode_fragment(control, value, context_id=1):
    return struct.pack(">IBB", len(value) + 2, context_id, control) + value


def encode_store_command(instance_uid="1.2.3", context_id=1):
    command = Dataset()
    command.AffectedSOPClassUID, command.CommandField, command.MessageID = MAMMOGRAM, 1, 1
    command.Priority, command.CommandDataSetType = 0, 0
    last_element = struct.pack("<HHI", 0, 0x1000, len(instance_uid)) + instance_uid.encode()
    return encode_fragment(3, encode(command, True, True) + last_element, context_id)


def exchange_pdu(connection, pdu):
    """Send `pdu`, and return the type and the body of the response."""
    connection.sendall(pdu)
    pdu_type, length = struct.unpack(">BxI", connection.recv(6, socket.MSG_WAITALL))
    return pdu_type, connection.recv(length, socket.MSG_WAITALL)


def open_connection(site):
    return socket.create_connection(("127.0.0.1", site.port))


def test_each_context_gets_its_first_readable_syntax(site):
    expected = [*TRANSFER_SYNTAXES, uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.MPEG2MPML]
    association = request_association(
        site.port,
        [
            *((MAMMOGRAM, syntax) for syntax in (*TRANSFER_SYNTAXES, uid.MPEG2MPML)),
            (MAMMOGRAM, [uid.JPEG2000Lossless, uid.ExplicitVRLittleEndian]),
            (MAMMOGRAM, [uid.MPEG2MPML, uid.JPEGLSLossless, uid.ExplicitVRLittleEndian]),
            (uid.VideoEndoscopicImageStorage, uid.MPEG2MPML),
            (ECHO,),
        ],
    )
    assert association.send_c_echo().Status == 0
    assert [context.transfer_syntax[0] for context in association.accepted_contexts[:-1]] == expected
    association.release()
    assert "association" not in site.read_log()


@needs_program("dcmdump")
@pytest.mark.parametrize(
    ("tags", "option"),
    [
        ({"SOPClassUID": uid.BreastTomosynthesisImageStorage, "NumberOfFrames": 60}, "--propose-uncompr"),
        ({"SOPClassUID": uid.BreastTomosynthesisImageStorage, "NumberOfFrames": 60}, "--propose-deflated"),
        ({"SOPClassUID": uid.MultiFrameTrueColorSecondaryCaptureImageStorage}, "--propose-uncompr"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, 0x7E010010: "HOLOGIC, Inc."}, "--propose-uncompr"),
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.6", "Modality": "US"}, "--propose-uncompr"),  # retired
    ],
)
def test_what_is_never_scored_is_acknowledged_and_not_kept(site, pacs, tmp_path, monkeypatch, tags, option):
    monkeypatch.setattr("mammo_tf.pacs.incoming_object.MAX_FILE_BYTES", BULK_BYTES // 2)
    large_image = make_image("LMLO", **{key: value for key, value in tags.items() if isinstance(key, str)})
    if 0x7E010010 in tags:
        block = large_image.private_block(0x7E01, tags[0x7E010010], create=True)
        block.add_new(0x10, "SQ", [item := Dataset()])
        item.PixelData, item["PixelData"].VR = bytes(BULK_BYTES), "OB"
        large_image[block.get_tag(0x10)].is_undefined_length = True
    else:
        large_image.PixelData = bytes(BULK_BYTES)
    paths = save_images(tmp_path / "exam", [make_image("LCC"), large_image, make_image("RCC", 0.9)])
    storescu = Path(shutil.which("dcmdump")).with_name("storescu")  # dcmtk's; pynetdicom has one too
    tracemalloc.start()
    try:
        subprocess.run([storescu, "--required", option, "127.0.0.1", str(site.port), *paths], check=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < BULK_BYTES / 3
    assert sum(path.stat().st_size for path in site.list_dicom_files()) < 10_000
    site.run_due_work()
    assert list(map(get_score, pacs.get_stored())) == pytest.approx([0.9])


def test_a_volume_in_transit_restarts_the_quiet_time_of_its_exam(site):
    send(site.port, [make_image("RCC")])
    (first_due,) = site.listener._due_times.values()
    volume = encode(make_image("LCC", NumberOfFrames=60, PixelData=bytes(2**22)), True, True)
    with open_connection(site) as connection:
        exchange_pdu(connection, encode_request())
        connection.sendall(encode_pdu(DATA, encode_store_command("1.23")))
        for start in range(0, 3 * 2**20, 2**19):
            connection.sendall(encode_pdu(DATA, encode_fragment(0, volume[start : start + 2**19])))
        wait_until(lambda: min(site.listener._due_times.values()) > first_due, 30)


def test_an_oversized_mammogram_is_reported_as_failed(site, monkeypatch):
    monkeypatch.setattr("mammo_tf.pacs.incoming_object.MAX_FILE_BYTES", 2**20)
    (report,) = site.process(make_image("LCC", PixelData=bytes(2**22)), make_image("RCC"))
    assert "Left CC: the file is larger than" in get_description(report)
    assert find_items(report, "Failed Detections")


def test_an_exam_with_nothing_to_score_is_logged(site):
    site.process(make_image("LCC", SOPClassUID=uid.DigitalMammographyXRayImageStorageForProcessing))
    assert "nothing to score in the images that arrived: set aside as raw pixels" in site.read_log()
    site.process(make_image("LCC", patient="P2", Modality="CT"))
    assert "with nothing to score: it is set aside as another modality" in site.read_log()


def test_rejections_have_their_status_and_leave_nothing(site, tmp_path, monkeypatch):
    image_without_study = make_image("LCC")
    del image_without_study.StudyInstanceUID
    assert send(site.port, [image_without_study]) == [0xA900]
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: collections.namedtuple("usage", "free")(2**20))
        assert send(site.port, [make_image("LCC")]) == [0xA700]
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
        assert send(site.port, [make_image("LCC")]) == [0xA700]
    assert sorted(path.name for path in site.spool.iterdir()) == [".lock", ".mammo-tf-spool", ".secret"]
    with pytest.warns(UserWarning, match="Invalid value"):
        image = make_image("LCC", patient="../e", StudyInstanceUID="../../up", SOPInstanceUID="../../../x")
        assert send(site.port, [image]) == [0]
    assert [path.parent.parent for path in tmp_path.rglob("*.dcm")] == [site.spool]
    assert [path.name for path in tmp_path.iterdir()] == ["spool"]


def test_only_allowed_callers_are_accepted(site):
    site.start(allow=["MODALITY@localhost", "ELSEWHERE@192.0.2.0/24"])
    for title, expected in ((b"MODALITY", ACCEPT), (b"ELSEWHERE", REJECT), (b"STRANGER", REJECT)):
        with open_connection(site) as connection:
            assert exchange_pdu(connection, encode_request(title))[0] == expected
    site.wait_for_log("from 'STRANGER' at 127.0.0.1: --allow does not name this caller")
    assert Caller.parse("A@192.0.2.0/24").matches("A", "::ffff:192.0.2.7")


def test_titles_may_be_padded_with_nul_and_an_object_may_come_in_one_pdu(site):
    site.start(allow=["MODALITY@localhost"])
    with open_connection(site) as connection:
        assert exchange_pdu(connection, encode_request(padding=b"\0"))[0] == ACCEPT
        fragments = encode_store_command("1.23") + encode_fragment(2, encode(make_image("LCC"), True, True))
        assert exchange_pdu(connection, encode_pdu(DATA, fragments))[0] == DATA
    assert len(site.list_dicom_files()) == 1


def test_every_rejected_request_is_logged_once_with_its_cause(site):
    cases = [
        (encode_request(calling=b""), REJECT, 3, "the calling AE title is blank"),
        (encode_request(called=b"", padding=b"\0"), REJECT, 7, "the called AE title is blank"),
        (encode_request(calling=b"A\n\x1b[2J"), REJECT, 3, r"title 'A\n\x1b[2J' has an invalid character"),
        (encode_request(called=b"\xe4"), REJECT, 7, r"the called AE title '\xe4' has an invalid character"),
        (encode_request(version=2), REJECT, 2, "protocol version not supported"),
        (encode_request(class_uid="1.\n" * 22), ABORT, 0, "must not exceed 64 characters"),
        (b"GET / ", ABORT, 0, "not a valid PDU"),
    ]
    for request, expected_type, expected_reason, cause in cases:
        with open_connection(site) as connection:
            pdu_type, body = exchange_pdu(connection, request)
        assert (pdu_type, body[-1]) == (expected_type, expected_reason)
        site.wait_for_log(cause)
    open_connection(site).close()
    wait_until(lambda: not site.listener._receiver.handlers, 10)
    assert len(site.read_log().splitlines()) == 2 + len(cases)


def test_every_aborted_association_is_logged_and_leaves_no_file(site, monkeypatch):
    data = encode_fragment(0, bytes(100))
    initial_pdus = encode_pdu(DATA, encode_store_command("1.23")) + encode_pdu(DATA, data)
    last_fragment = encode_fragment(2, bytes(8))
    cases = [
        (encode_pdu(DATA, encode_store_command("1" * 66) + last_fragment), "must not exceed 64 characters"),
        (encode_pdu(DATA, encode_store_command("1.23", 3) + last_fragment), "context 3 was not accepted"),
        (initial_pdus + encode_pdu(ABORT, bytes(4)), "the caller sent an A-ABORT"),
        (initial_pdus, "the caller closed the connection without a release"),
    ]
    for pdus, cause in cases:
        with open_connection(site) as connection:
            assert exchange_pdu(connection, encode_request())[0] == ACCEPT
            connection.sendall(pdus)
        site.wait_for_log(cause)
    wait_until(lambda: not site.listener._receiver.handlers, 10)
    assert site.list_dicom_files() == []
    assert len(site.read_log().splitlines()) == 2 + len(cases)


def test_limits_timeouts_and_unsupported_classes_are_logged(site, monkeypatch):
    monkeypatch.setattr("mammo_tf.pacs.receiver._MAX_ASSOCIATIONS", 1)
    monkeypatch.setattr("mammo_tf.pacs.receiver._IDLE_TIMEOUT_SECONDS", 1)
    site.start()
    with open_connection(site) as first:
        exchange_pdu(first, encode_request(class_uid="1.2.3.4"))
        with open_connection(site) as second:
            assert exchange_pdu(second, encode_request())[0] == REJECT
        assert exchange_pdu(first, b"")[0] == ABORT
    for cause in (
        "Refused SOP classes from 'MODALITY' at 127.0.0.1: 1.2.3.4",
        "limit exceeded",
        "idle for 1 s",
    ):
        site.wait_for_log(cause)
