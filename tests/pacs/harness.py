"""A destination, a caller and a fake model, for testing the listener without TensorFlow."""

import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, evt

from exams import BIRTH_DATE, PATIENT_NAME, VIEWS, find_free_port, find_items, wait_until
from mammo_tf.errors import ImageError
from mammo_tf.inference.predictions import Finding, ModelDescription, Prediction
from mammo_tf.pacs.listener import Listener
from mammo_tf.reading.reader import read_mammogram
from mammo_tf.reporting.hanging import ViewImage, _encode_webp

MAMMOGRAM, ECHO = uid.DigitalMammographyXRayImageStorageForPresentation, "1.2.840.10008.1.1"
ABORT = "abort"


def make_image(view, score=0.1, *, patient="P1", seed=0, **tags):
    """Return a 32×32 mammogram whose first pixel encodes `score` for `FakeModel`."""
    pixels = np.random.default_rng([seed, *view.encode()]).integers(256, size=(32, 32), dtype=np.uint8)
    pixels[0, :3] = round(score * 250), 0, 255
    dicom = Dataset()
    dicom.SOPClassUID, dicom.Modality, dicom.SpecificCharacterSet = MAMMOGRAM, "MG", "ISO_IR 100"
    dicom.SOPInstanceUID = uid.generate_uid(entropy_srcs=[patient, view])
    dicom.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[patient, view, "series"])
    dicom.StudyInstanceUID = uid.generate_uid(entropy_srcs=[patient, "study"])
    dicom.PatientID, dicom.PatientName, dicom.PatientBirthDate = patient, PATIENT_NAME, BIRTH_DATE
    dicom.AccessionNumber, dicom.ImageLaterality, dicom.ViewPosition = "A1", view[0], view[1:]
    dicom.set_pixel_data(pixels, "MONOCHROME2", 8, generate_instance_uid=False)
    dicom.update(tags)
    return dicom


def make_exam(scores=None, views=VIEWS, **options):
    return [make_image(view, (scores or {}).get(view, 0.1), **options) for view in views]


@dataclass
class FakeModel:
    """A fake `Predictor` and `Scorer`. A finding is shown if its score is at least `finding_threshold`."""

    digest: str = "a" * 64
    threshold: float = 0.5
    finding_threshold: float = 0.8
    classes: tuple = ("normal", "suspicious")
    view_rule: str = "maximum"
    is_remote = False

    @property
    def model(self):
        return SimpleNamespace(version=self.digest)

    def get_latest_scorer(self):
        return self

    def describe_model(self):
        return ModelDescription(
            "fake", self.digest[:12], self.digest, self.classes, True, self.threshold, "", True
        )

    def predict_tasks(self, tasks):
        return [self._predict(task.file) for task in tasks]

    def _predict(self, path):
        try:
            mammogram = read_mammogram(path)
        except ImageError as error:
            return Prediction(path, error=str(error))
        score = round(int(mammogram.pixels[0, 0]) / 257 / 250, 2)
        return Prediction(
            path,
            self.classes[score >= self.threshold],
            dict(zip(self.classes, (1 - score, score), strict=True)),
            findings=(Finding("mass", (8, 8, 16, 16), score, score >= self.finding_threshold),),
            finding_threshold=self.finding_threshold,
            thresholds=dict.fromkeys(("image", "breast", "patient"), self.threshold),
            identity=mammogram.compute_digest(),
            view_image=ViewImage(
                _encode_webp(Image.new("L", (360, 900), 128), 65), (360, 900), False, None, (), ()
            ),
            model_digest=self.digest,
            view_rule=self.view_rule,
        )


class Pacs:
    """A storage SCP that records every received object, including duplicates.

    `responses` maps a modality to its response status or ABORT; `status` is the default.
    """

    def __init__(self):
        self.port, self.received, self.status, self.entity = find_free_port(), [], 0, AE("PACS")
        self.responses, self.stored = {}, []
        self.entity.supported_contexts = AllStoragePresentationContexts

    def start(self, tls=None):
        def store(event):
            dataset = event.dataset
            self.received.append(dataset)
            if (response := self.responses.get(dataset.Modality, self.status)) == ABORT:
                event.assoc.abort()
                return 0
            if response == 0:
                self.stored.append(dataset)
            return response

        self.entity.start_server(("127.0.0.1", self.port), False, tls, [(evt.EVT_C_STORE, store)])

    def wait_for_reports(self, count):
        wait_until(lambda: len(self.received) >= 3 * count)
        return [dicom for dicom in self.received if dicom.Modality == "SR"]

    def get_stored(self, modality="SR"):
        return [dicom for dicom in self.stored if dicom.Modality == modality]


def request_association(port, contexts, title="MODALITY", **options):
    entity = AE(title)
    for context in contexts:
        entity.add_requested_context(*context)
    return entity.associate("127.0.0.1", port, **options)


def send(port, images, **options):
    association = request_association(
        port, {(dicom.SOPClassUID, ensure_transfer_syntax(dicom)) for dicom in images}, **options
    )
    statuses = [association.send_c_store(dicom).Status for dicom in images]
    association.release()
    return statuses


def ensure_transfer_syntax(dicom):
    dicom.ensure_file_meta()
    return dicom.file_meta.setdefault("TransferSyntaxUID", uid.ExplicitVRLittleEndian).value


def wait_for_empty_spool(spool):
    """Wait until no image or result is left, and return the other files."""
    wait_until(lambda: not list(spool.rglob("*.dcm")))
    return [path for path in spool.rglob("*") if path.is_file()]


def get_description(report):
    return find_items(report, "Impression Description")[0].TextValue


def get_marked_views(report):
    """Return the laterality and the instance UID of the image of each finding."""
    library = find_items(report, "Image Library")[0].ContentSequence
    entries = [
        library[centre.ContentSequence[0].ReferencedContentItemIdentifier[-1] - 1]
        for centre in find_items(report, "Center")
    ]
    return [
        (
            find_items(entry, "Image Laterality")[0].ConceptCodeSequence[0].CodeMeaning[0],
            entry.ReferencedSOPSequence[0].ReferencedSOPInstanceUID,
        )
        for entry in entries
    ]


def get_predecessor(report):
    series = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    return series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID


class Site:
    """A listener with a FakeModel. Its timers never expire by themselves: `run_due_work` fires them."""

    def __init__(self, spool, pacs, capfd):
        self.spool, self.pacs, self.model, self.listener = spool, pacs, FakeModel(), None
        self._capfd, self._log = capfd, ""

    def start(self, port=0, **options):
        self.stop()
        destination = f"PACS@127.0.0.1:{self.pacs.port}"
        self.listener = Listener(
            self.spool, destination, lambda: self.model, port=port, quiet_seconds=999, **options
        )
        note_failure = self.listener._record_failure
        self.listener._record_failure = lambda *arguments: 999 + note_failure(*arguments)
        self.port = self.listener.port

    def stop(self):
        if self.listener:
            self.listener.stop()
            self.listener = None

    def run_due_work(self):
        """Make one attempt at each waiting exam, and wait for all of them."""
        listener = self.listener
        with listener._condition:
            listener._due_times = dict.fromkeys(listener._due_times, 0)
            listener._condition.notify_all()
            assert listener._condition.wait_for(
                lambda: (
                    not listener._active_exams
                    and all(due > time.monotonic() for due in listener._due_times.values())
                ),
                60,
            )

    def process(self, *images):
        """Send `images` as one batch, and return the reports that the destination stores because of it."""
        report_count = len(self.pacs.get_stored())
        assert not any(send(self.port, images))
        self.run_due_work()
        return self.pacs.get_stored()[report_count:]

    def read_log(self):
        self._log += self._capfd.readouterr().err
        return self._log

    def wait_for_log(self, text):
        try:
            wait_until(lambda: text in self.read_log(), 20)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in the log:\n{self._log}") from None

    def list_dicom_files(self):
        return sorted(self.spool.rglob("*.dcm"))
