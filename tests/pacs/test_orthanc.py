import base64
import contextlib
import io
import json
import shutil
import subprocess
import sys
import urllib.request

import pydicom
import pytest
from pydicom import uid

from exams import VIEWS, find_free_port, get_score, make_phantom_exam, save_images, wait_until
from mammo_tf.pacs.receiver import _AssociationHandler
from support import ROOT, needs_program

from .harness import make_image, wait_for_empty_spool

pytestmark = needs_program("Orthanc")


class Orthanc:
    """Orthanc with the project's settings and script. It forwards to `listener_port`."""

    def __init__(self, directory, listener_port):
        self.http_port, self.dicom_port, self.process = find_free_port(), find_free_port(), None
        self._path = shutil.copytree(ROOT / "serving/orthanc", directory / "orthanc") / "orthanc.json"
        self.log_path = directory / "orthanc.log"
        settings = json.loads(self._path.read_text()) | {
            "HttpPort": self.http_port,
            "DicomPort": self.dicom_port,
            "StorageDirectory": str(directory / "db"),
            "DicomModalities": {"cad": ["MAMMO_TF", "127.0.0.1", listener_port]},
            "ExecuteLuaEnabled": True,
            # Orthanc cannot bind to loopback alone, so remote access is disabled.
            "RemoteAccessAllowed": False,
            "DicomCheckModalityHost": True,
            "DicomAlwaysAllowStore": False,
            "DicomAlwaysAllowEcho": False,
        }
        self._path.write_text(json.dumps(settings))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._opener.addheaders = [("Authorization", f"Basic {base64.b64encode(b'admin:secret').decode()}")]

    def start(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(["Orthanc", self._path], stderr=log)
        wait_until(lambda: self.request("system"))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def request(self, path, body=None):
        url = f"http://127.0.0.1:{self.http_port}/{path}"
        with contextlib.suppress(OSError), self._opener.open(url, body) as response:
            return response.read()

    def upload(self, image):
        image.save_as(stream := io.BytesIO(), enforce_file_format=True)
        return json.loads(self.request("instances", stream.getvalue()))

    def count_failed_jobs(self):
        return sum(job["State"] == "Failure" for job in json.loads(self.request("jobs?expand")))


@pytest.fixture
def orthanc(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTHANC_PASSWORD", "secret")
    orthanc = Orthanc(tmp_path, port := find_free_port())
    orthanc.listener_port = port
    orthanc.start()
    yield orthanc
    orthanc.kill()


def list_received_views(site):
    headers = [pydicom.dcmread(path) for path in sorted(site.spool.glob("exam-*/image-*"))]
    return [header.ImageLaterality + header.ViewPosition for header in headers]


def test_only_2d_mammograms_are_forwarded_and_none_is_missed_while_either_side_is_down(orthanc, site):
    tomosynthesis = {"SOPClassUID": uid.BreastTomosynthesisImageStorage}
    for image in (
        make_image("LCC"),
        make_image("LML", NumberOfFrames=2, **tomosynthesis),
        make_image("RML", SOPClassUID=uid.DigitalMammographyXRayImageStorageForProcessing),
        make_image(
            "RMLO", NumberOfFrames=1, ImageType=["DERIVED", "PRIMARY", "GENERATED_2D"], **tomosynthesis
        ),
    ):
        orthanc.upload(image)
    wait_until(orthanc.count_failed_jobs)
    orthanc.kill()
    orthanc.start()
    wait_until(
        lambda: "Connection refused" in orthanc.log_path.read_text().rpartition("Orthanc has started")[2]
    )
    orthanc.process.terminate()
    assert orthanc.process.wait(30) == 0
    orthanc.start()
    site.start(port=orthanc.listener_port)
    orthanc.upload(make_image("RCC"))
    wait_until(lambda: "RCC" in list_received_views(site))
    assert list(dict.fromkeys(list_received_views(site))) == ["LCC", "RMLO", "RCC"]


def test_a_rejected_instance_is_skipped_and_a_full_disk_is_retried(orthanc, site, monkeypatch):
    """The heartbeat of newer versions is simulated, which also skips the script's sleep."""
    site.start(port=orthanc.listener_port)

    def send_heartbeats_until(condition):
        wait_until(
            lambda: orthanc.request("tools/execute-script", b"OnHeartBeat()") is not None and condition()
        )

    send_heartbeats_until(lambda: True)
    with monkeypatch.context() as patch:
        patch.setattr("mammo_tf.pacs.spool._RESERVE_BYTES", 2**70)
        orthanc.upload(make_image("LCC"))
        send_heartbeats_until(lambda: site.read_log().count("A700") > 6)
    add_to_spool = _AssociationHandler._add_to_spool

    def reject_oblique_views(handler, incoming):
        return 0xC000 if incoming.inspection.header.view == "MLO" else add_to_spool(handler, incoming)

    monkeypatch.setattr(_AssociationHandler, "_add_to_spool", reject_oblique_views)
    orthanc.upload(make_image("LMLO"))
    orthanc.upload(make_image("RCC"))
    send_heartbeats_until(lambda: "RCC" in list_received_views(site))
    assert list_received_views(site) == ["LCC", "RCC"]
    assert "which is given up" in orthanc.log_path.read_text()


def test_the_round_trip_survives_sigkill(builtin, orthanc, tmp_path):
    images = make_phantom_exam("orthanc", ["LCC", "LMLO"])
    images[0].compress(uid.RLELossless, generate_instance_uid=False)
    files = save_images(tmp_path / "exam", images)
    command = [sys.executable, "-m", "mammo_tf", "listen", f"--port={orthanc.listener_port}"]
    command += [f"--spool={tmp_path / 'spool'}", f"--send=ORTHANC@127.0.0.1:{orthanc.dicom_port}"]
    with contextlib.ExitStack() as stack:

        def start_listener(quiet_seconds):
            arguments = [*command, "--allow=ORTHANC@127.0.0.1", f"--quiet-seconds={quiet_seconds}"]
            process = stack.enter_context(subprocess.Popen(arguments))
            stack.callback(process.kill)
            return process

        listener = start_listener(600)
        (study,) = {orthanc.upload(image)["ParentStudy"] for image in images}
        wait_until(lambda: len(list(tmp_path.glob("spool/exam-*/image-*"))) == len(files), 180)
        listener.kill()
        listener.wait()
        listener = start_listener(1)
        wait_for_empty_spool(tmp_path / "spool")
        listener.terminate()
        assert listener.wait(60) == 0
    stored = json.loads(orthanc.request(f"studies/{study}/instances"))
    assert len(stored) == len(json.loads(orthanc.request("instances"))) == len(VIEWS) + 3
    results = {}
    for instance in stored:
        dicom = pydicom.dcmread(io.BytesIO(orthanc.request(f"instances/{instance['ID']}/file")))
        results[dicom.SOPClassUID] = dicom, instance["ID"]
    preview = orthanc.request(f"instances/{results[uid.SecondaryCaptureImageStorage][1]}/preview")
    assert preview.startswith(b"\x89PNG")
    (expected,) = builtin.predict_by("patient", files)
    assert get_score(results[uid.MammographyCADSRStorage][0]) == pytest.approx(expected.score, abs=1e-6)
