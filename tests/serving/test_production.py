import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import grpc._channel
import imagecodecs
import numpy as np
import pydicom
import pytest
import tensorflow as tf
from tensorflow_serving.apis import get_model_status_pb2, model_service_pb2_grpc, predict_pb2

import mammo_tf
from exams import wait_until
from mammo_tf import MammoError, Tls
from mammo_tf.cli import main
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.serving import versions, wire
from mammo_tf.serving.client import RemoteModel
from mammo_tf.serving.protocol import build_raw_inputs
from mammo_tf.serving.server import ModelServer
from support import ROOT, create_certificate, needs_program, run_python, run_script

INPUTS = build_raw_inputs(np.eye(600, dtype=np.uint16), 0.1)  # above gRPC's own limit for retries


def test_the_clients_messages_are_tensorflow_servings():
    request = predict_pb2.PredictRequest.FromString(wire.encode_predict_request("m", "raw", INPUTS))
    assert (request.model_spec.name, request.model_spec.signature_name) == ("m", "raw")
    assert {key: tf.make_ndarray(value).tolist() for key, value in request.inputs.items()} == {
        key: value if key == "pixels" else value.tolist() for key, value in INPUTS.items()
    }
    values = {"a": [[0.5, 1.5]], "b": [2.5], "c": [[1, -2]], "d": [True], "e": [[b"x", b"y"]]}
    response = predict_pb2.PredictResponse(outputs={k: tf.make_tensor_proto(v) for k, v in values.items()})
    assert {
        k: v.tolist() for k, v in wire.decode_predict_response(response.SerializeToString()).items()
    } == values


def test_one_string_is_not_repeated_to_fill_a_claimed_shape(server):
    request = predict_pb2.PredictRequest.FromString(wire.encode_predict_request(server.name, "raw", INPUTS))
    request.inputs["pixels"].tensor_shape.dim[0].size = 128
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError, match="do not fit"):
        channel.unary_unary(f"/{wire.SERVICE}/Predict")(request.SerializeToString())


def test_the_client_needs_no_tensorflow(server, png):
    result = run_python("-X", "importtime", "-m", "mammo_tf", "predict", png, "--server", server.address)
    assert (result.returncode, "tensorflow" in result.stderr) == (0, False)


@pytest.fixture
def mock_server():
    """A gRPC server whose Predict pops and calls one of `actions` for each request."""
    actions, server = [], grpc.server(ThreadPoolExecutor(8))
    methods = {
        "GetModelMetadata": lambda *_: b"",
        "Predict": lambda _, context: actions.pop(0)(context) or b"",
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, handlers)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield address, actions
    server.stop(0)


def make_abort_action(code, details="no"):
    return lambda context: context.abort(grpc.StatusCode[code], details)


def test_only_an_unavailable_or_overloaded_server_is_retried(mock_server):
    address, actions = mock_server
    actions += [
        make_abort_action("UNAVAILABLE"),
        make_abort_action("RESOURCE_EXHAUSTED", ""),
        make_abort_action("RESOURCE_EXHAUSTED"),
        lambda _: None,
    ]
    assert (RemoteModel(address).run("raw", INPUTS), actions) == ({}, [])
    for action, message in [
        (make_abort_action("INVALID_ARGUMENT"), "no"),
        (make_abort_action("RESOURCE_EXHAUSTED", "Received message larger than max"), "larger than max"),
        (make_abort_action("INTERNAL"), "returned INTERNAL"),
        (lambda _: time.sleep(2), "did not respond within 1 s"),
    ]:
        actions[:] = [action, "not reached"]
        with pytest.raises(MammoError, match=message):
            RemoteModel(address, timeout=1).run("raw", INPUTS)
        assert actions == ["not reached"]


@pytest.mark.parametrize(
    ("code", "message"), [("RESOURCE_EXHAUSTED", "overloaded"), ("INVALID_ARGUMENT", "no reason")]
)
def test_a_row_has_an_error_even_if_the_server_gives_no_details(mock_server, png, capsys, code, message):
    address, actions = mock_server
    actions += [make_abort_action(code, "")] * 50
    assert message in mammo_tf.predict(png, server=address, timeout=1)[0].error
    assert main(["predict", str(png), "--server", address, "--timeout", "1"]) == 1
    assert message in capsys.readouterr().err


def test_several_requests_are_in_flight(mock_server, png):
    address, actions = mock_server
    barrier = threading.Barrier(5, timeout=20)
    actions += [lambda context: (barrier.wait(), make_abort_action("INVALID_ARGUMENT")(context))] * 5
    predictions = mammo_tf.Predictor(server=address, in_flight=5).predict([png] * 5)
    assert [prediction.error for prediction in predictions] == ["no"] * 5


def test_sigterm_ends_a_client_whose_server_has_stalled(mock_server, png):
    address, actions = mock_server
    request_received, released = threading.Event(), threading.Event()

    def stall(_):
        request_received.set()
        released.wait(60)

    actions.append(stall)
    arguments = [sys.executable, "-m", "mammo_tf", "predict", png, "--server", address]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as client:
        try:
            assert request_received.wait(60)
            client.terminate()
            assert (client.communicate(timeout=20)[1].strip(), client.returncode) == ("Stopped.", 130)
        finally:
            released.set()
            client.kill()


def test_an_interrupt_cannot_split_the_start_of_a_call(mock_server, monkeypatch):
    """Python raises KeyboardInterrupt only on the main thread."""
    threads, start_call = [], grpc._channel._UnaryUnaryMultiCallable.future
    monkeypatch.setattr(
        grpc._channel._UnaryUnaryMultiCallable,
        "future",
        lambda *arguments: threads.append(threading.current_thread()) or start_call(*arguments),
    )
    mammo_tf.Predictor(server=mock_server[0])
    assert threads
    assert threading.main_thread() not in threads


@needs_program("openssl")
def test_tls_with_client_certificates(run, png, tmp_path):
    client_files, server_files = (create_certificate(tmp_path, name) for name in ("client", "server"))
    server = ModelServer(run.model, port=0, tls=Tls(client_files[0], *server_files))
    try:
        [prediction] = mammo_tf.predict(png, server=server.address, tls=Tls(server_files[0], *client_files))
        assert sum(prediction.probabilities.values()) == pytest.approx(1)
        for tls in (None, Tls(server_files[0]), Tls(client_files[0], *client_files)):
            with pytest.raises(MammoError, match=r"TLS|--tls"):
                mammo_tf.predict(png, server=server.address, tls=tls)
    finally:
        server.stop()
    run_python(
        ROOT / "serving/make_ssl_config.py",
        tmp_path / "ssl.config",
        *server_files,
        client_files[0],
        check=True,
    )
    fields = dict(line.split(": ", 1) for line in (tmp_path / "ssl.config").read_text().splitlines())
    assert (json.loads(fields["server_key"]), fields["client_verify"]) == (
        server_files[1].read_text(),
        "true",
    )
    assert (tmp_path / "ssl.config").stat().st_mode & 0o007 == 0


def test_serve_follows_new_versions_and_a_rollback_but_not_a_damaged_one(run, tmp_path, capfd):
    def get_available_versions(**spec):
        request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "export", **spec})
        with grpc.insecure_channel(server.address) as channel:
            response = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, 10)
        return [entry.version for entry in response.model_version_status if entry.state == entry.AVAILABLE]

    export = shutil.copytree(run.model, tmp_path / "export/1").parent
    assert main(["rollback", str(export)]) == 2
    server = ModelServer(export, port=0)
    try:
        pinned_model, inputs = (
            RemoteModel(server.address),
            build_raw_inputs(make_phantom(0, rows=256).pixels, 0),
        )
        shutil.copytree(run.model, tmp_path / "next").rename(export / "2")
        wait_until(lambda: server.version == 2)
        assert (pinned_model.version, pinned_model.get_latest_version().version) == (1, 2)
        assert (get_available_versions(), get_available_versions(version={"value": 1})) == ([2, 1], [1])
        assert pinned_model.run("raw", inputs)["probabilities"].sum() == pytest.approx(1)
        (export / "3").mkdir()
        (export / "3/saved_model.pb").write_bytes(b"damaged")
        wait_until(lambda: "Still serving version 2" in capfd.readouterr().err)
        shutil.copytree(run.model, export / "3", dirs_exist_ok=True)
        wait_until(lambda: server.version == 3)
        with pytest.raises(MammoError, match=r"version 1 of export at .* is no longer served"):
            pinned_model.run("raw", inputs)
        assert main(["rollback", str(export)]) == main(["rollback", str(export)]) == 0
        wait_until(lambda: server.version == 1)
        assert get_available_versions() == [1]
    finally:
        server.stop()


def test_a_short_load_of_good_and_bad_requests(server):
    load = runpy.run_path(str(ROOT / "benchmarks/load.py"))
    counts = load["run_load_test"](
        server.address, server.name, load["make_phantom_pngs"](4, rows=200), clients=16, seconds=3
    )
    assert (counts["wrong"], counts["right"] > 0, counts["refused"] > 0) == (0, True, True)


@needs_program("grpcurl")
def test_grpcurl_gets_the_prediction_that_is_stored_with_the_exports_phantom(run, server):
    example = run.model / "assets.extra"
    arguments = [ROOT / "serving/grpcurl.sh", server.address, server.name]
    arguments += [example / "phantom.png", wire.PROTOSET, "0.2"]
    stdout = subprocess.check_output(arguments, text=True)
    outputs = json.loads(stdout.replace("_val", "Val"))["outputs"]  # its versions spell fields differently
    expected = json.loads((example / "phantom.json").read_text())
    assert outputs["probabilities"]["floatVal"] == pytest.approx(
        [*expected["probabilities"].values()], abs=1e-5
    )
    assert outputs["box"]["intVal"] == expected["box"]
    assert expected["pixel_spacing_mm"] == 0.2


def test_the_exports_phantom_follows_the_rules_for_clients(run):
    dicom = pydicom.dcmread(run.model / "assets.extra/phantom.dcm")
    windowed = (dicom.pixel_array - (dicom.WindowCenter - 0.5)) / (dicom.WindowWidth - 1) + 0.5
    assert dicom.PhotometricInterpretation == "MONOCHROME1"
    expected = np.rint((1 - windowed.clip(0, 1)) * 65535)
    np.testing.assert_array_equal(imagecodecs.imread(run.model / "assets.extra/phantom.png"), expected)


@pytest.mark.parametrize("umask", [0o027, 0o077])
def test_the_containers_user_can_list_an_export_made_under_any_umask(run, tmp_path, umask):
    old_umask = os.umask(umask)
    try:
        version = versions.publish_version(run.model, tmp_path / "export")
    finally:
        os.umask(old_umask)
    assert all(
        path.stat().st_mode & 0o005 == 0o005 for path in (version.parent, version, version / "variables")
    )


def test_no_script_or_command_overwrites_or_renames_user_files(tmp_path):
    for name in ("1/scan", "2/scan", "phantoms/labels.csv"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("mine")
    user_file = tmp_path / "phantoms/labels.csv"
    assert main(["rollback", str(tmp_path)]) == main(["demo", "--out", str(tmp_path)]) == 2
    assert (
        "did not write it"
        in run_python(ROOT / "serving/make_ssl_config.py", user_file, user_file, user_file).stderr
    )
    assert [path.read_text() for path in (tmp_path / "2/scan", user_file)] == ["mine"] * 2


def test_the_packaged_descriptors_are_those_of_the_installed_api(tmp_path):
    run_script(ROOT / "serving/write_protoset.py", tmp_path / "protoset")
    assert (tmp_path / "protoset").read_bytes() == wire.PROTOSET.read_bytes()
