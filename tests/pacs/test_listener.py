import contextlib
import os
import shutil
import socket
import ssl
import subprocess
import sys

import pydicom
import pytest

import mammo_tf
from exams import (
    find_free_port,
    find_items,
    get_outcome,
    get_score,
    list_dicom_errors,
    make_phantom_exam,
    make_phantom_image,
    save_images,
    wait_until,
)
from mammo_tf import InputError, Tls
from mammo_tf.cli import main
from mammo_tf.errors import RetryableError
from mammo_tf.pacs.listener import Listener
from mammo_tf.serving.server import ModelServer
from support import create_certificate, needs_program

from .harness import ECHO, ensure_transfer_syntax, request_association, send, wait_for_empty_spool


@pytest.fixture
def listen(builtin, pacs, tmp_path):
    with contextlib.ExitStack() as stack:

        def listen(connect=lambda: builtin, quiet_seconds=1, **options):
            stack.close()
            destination = f"PACS@127.0.0.1:{pacs.port}"
            listener = Listener(
                tmp_path / "spool", destination, connect, port=0, quiet_seconds=quiet_seconds, **options
            )
            stack.callback(listener.stop)
            return listener.port

        yield listen


def test_a_late_view_makes_a_result_of_all_views_that_names_the_one_it_replaces(
    listen, pacs, builtin, tmp_path, capfd
):
    pacs.start()
    images, port = make_phantom_exam("late", ["RCC"]), listen()
    assert send(port, images[:3]) == [0, 0, 0]
    (first,) = pacs.wait_for_reports(1)
    assert "left MLO view is missing" in find_items(first, "Impression Description")[0].TextValue
    for path in wait_for_empty_spool(tmp_path / "spool"):
        assert (b"Zo" + "ë".encode()) not in path.read_bytes() and b"19570203" not in path.read_bytes()
        assert path.stat().st_mode & 0o077 == 0
    port = listen()
    send(port, images[3:])
    second = pacs.wait_for_reports(2)[1]
    predecessor = second.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
    assert predecessor.ReferencedSOPInstanceUID == first.SOPInstanceUID
    assert len(find_items(second, "Image Library")[0].ContentSequence) == 4
    scored = builtin.predict_exams(save_images(tmp_path / "exam", images))
    assert get_score(second) == pytest.approx(scored.get_exam_results()[0].aggregate.score, abs=1e-6)
    mammo_tf.write_dicom_results(
        builtin.predict_exams(save_images(tmp_path / "early", images[:3])), tmp_path / "out"
    )
    assert {pydicom.dcmread(f).SOPInstanceUID for f in (tmp_path / "out").iterdir()} == {
        d.SOPInstanceUID for d in pacs.received[:3]
    }
    if shutil.which("dciodvfy"):
        for dicom in pacs.received:
            ensure_transfer_syntax(dicom)
        assert [list_dicom_errors(path) for path in save_images(tmp_path / "got", pacs.received[3:])] == [
            []
        ] * 3

    # A PACS that forwards the whole study again, including the results, causes no loop.
    wait_for_empty_spool(tmp_path / "spool")
    assert not any(
        send(
            port,
            [
                *images,
                *pacs.received,
                make_phantom_image(
                    "late", "LCC", SOPInstanceUID="1.2.3", PresentationIntentType="FOR PROCESSING"
                ),
            ],
        )
    )
    wait_for_empty_spool(tmp_path / "spool")
    assert len(pacs.received) == 6
    assert "Müßig" not in capfd.readouterr().err

    (record,) = (tmp_path / "spool").glob("exam-*")
    os.utime(record, (0, 0))
    listen()
    wait_until(lambda: not record.exists())


def test_no_exam_is_lost_while_the_model_server_or_the_pacs_is_down(
    listen, pacs, builtin, tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr("mammo_tf.serving.server._load_version", lambda _: builtin.model)
    address, log_chunks = f"127.0.0.1:{find_free_port()}", []

    def wait_for_log(text):
        return wait_until(lambda: log_chunks.append(capfd.readouterr().err) or text in "".join(log_chunks))

    port = listen(lambda: mammo_tf.Predictor(server=address), quiet_seconds=0)
    assert send(port, make_phantom_exam("waiting", ["LCC"], ["LCC"])) == [0]
    wait_for_log("stays in the spool")
    server = ModelServer(builtin.model.directory.parent, port=int(address.split(":")[1]))
    try:
        wait_for_log("does not respond")
    finally:
        server.stop()
    pacs.status = 0xA700
    pacs.start()
    listen(quiet_seconds=0)
    wait_for_log("with the status A700")
    assert len(list(tmp_path.glob("spool/*/mammo-tf-*"))) == 3
    pacs.status = 0
    wait_for_empty_spool(tmp_path / "spool")
    assert pacs.received[:3] == pacs.received[-3:]
    assert get_outcome(pacs.wait_for_reports(1)[0]) == "Not all algorithms succeeded; with findings"


def test_a_client_and_a_listener_with_a_server_draw_without_tensorflow(server, pacs, tmp_path):
    code = "import sys; sys.modules['tensorflow'] = None; from mammo_tf.cli import start; sys.exit(start())"
    command, port = [sys.executable, "-c", code], find_free_port()
    images = make_phantom_exam("remote", ["LCC"], ["LCC"])
    outputs = [f"--{name}={tmp_path / name}" for name in ("pictures", "heatmaps", "worklist", "dicom")]
    (file,) = save_images(tmp_path / "exam", images)
    subprocess.run([*command, "predict", file, "--server", server.address, *outputs], check=True)
    assert [len(list((tmp_path / name).iterdir())) for name in ("pictures", "heatmaps", "dicom")] == [1, 1, 3]
    assert "data:image/webp" in (tmp_path / "worklist").read_text()

    pacs.start()
    options = [f"--spool={tmp_path / 'spool'}", f"--send=PACS@127.0.0.1:{pacs.port}", "--quiet-seconds=0"]
    arguments = [*command, "listen", "--server", server.address, f"--port={port}", *options]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as listener:
        try:
            assert any("Listening as" in line for line in listener.stderr)
            assert send(port, images) == [0]
            pacs.wait_for_reports(1)
        finally:
            listener.terminate()
    expected = pydicom.dcmread(next((tmp_path / "dicom").glob("*-SC-*")))
    assert pacs.get_stored("MG")[0].PixelData == expected.PixelData


def test_an_overloaded_server_is_retried_and_a_damaged_image_is_reported(listen, pacs, builtin, monkeypatch):
    pacs.start()
    port, run, pending_errors = listen(), builtin.model.run, [RetryableError("overloaded")]

    def fail_once(*arguments):
        if pending_errors:
            raise pending_errors.pop()
        return run(*arguments)

    monkeypatch.setattr(builtin.model, "run", fail_once)
    damaged = make_phantom_image("damaged", "LCC")
    send(port, make_phantom_exam("sound", views=["RCC", "LCC"]))
    assert get_outcome(pacs.wait_for_reports(1)[0]) == "All algorithms succeeded; without findings"
    damaged.PixelData = damaged.PixelData[:1000]
    assert send(port, [damaged]) == [0]
    assert get_outcome(pacs.wait_for_reports(2)[1]) == "No algorithms succeeded; without findings"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "--allow AE@HOST"),
        (["--allow", "PACS"], "--allow must be AE@HOST"),
        (["--send", "127.0.0.1:104"], "--send must be"),
        (["--ae-title", "A" * 17], "not a valid AE title"),
        (["--quiet-seconds", "nan"], "--quiet-seconds must be finite and at least 0"),
        (["--spool", "."], "holds other files"),
    ],
)
def test_invalid_arguments_are_rejected(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "image-mine.dcm").touch()
    assert main(["listen", "--spool", "spool", "--port", "0", "--send", "PACS@127.0.0.1:1", *options]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["image-mine.dcm"]


def test_a_spool_has_one_listener(listen, tmp_path):
    listen()
    with pytest.raises(InputError, match="Another listener"):
        Listener(tmp_path / "spool", "PACS@127.0.0.1:1", port=0)


@needs_program("openssl")
def test_tls_both_ways_with_client_certificates(listen, pacs, tmp_path, capfd):
    listener_files, peer_files = (create_certificate(tmp_path, name) for name in ("listener", "peer"))
    pacs.start(
        Tls(listener_files[0], *peer_files).configure_server_context(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    )
    port = listen(tls=Tls(peer_files[0], *listener_files), send_tls=Tls(peer_files[0], *listener_files))
    with socket.create_connection(("127.0.0.1", port)):  # an idle connection blocks no other
        for tls in (None, (Tls(listener_files[0]).create_client_context(), "127.0.0.1")):
            assert not request_association(port, [(ECHO,)], tls_args=tls).is_established
        trusted_tls = (Tls(listener_files[0], *peer_files).create_client_context(), "127.0.0.1")
        assert send(port, make_phantom_exam("tls", views=["LCC"]), tls_args=trusted_tls) == [0]
    assert len(pacs.wait_for_reports(1)) == 1
    assert "TLS failed (" in capfd.readouterr().err
