"""Send full-size four-view exams to the listener from four concurrent senders, with two `kill -9`.

Usage: python benchmarks/pacs.py DATA OUT [--exams N]
It needs dcmtk's storescu. The exams are enlarged rsna-screening images, and take 68 MB each in OUT.
"""

import argparse
import collections
import contextlib
import csv
import socket
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from processes import PROGRAM, read_memory_mb
from pydicom import uid
from pynetdicom import AE, AllStoragePresentationContexts, evt

from mammo_tf.files import read_csv
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.phantoms.dataset import to_dicom

VIEWS = [(side, view) for view in ("CC", "MLO") for side in "RL"]
SIZE, SENDER_COUNT, QUIET_SECONDS, SINGLE_EXAM_COUNT, KILL_FRACTIONS = (2560, 3328), 4, 5, 10, (0.1, 0.25)


def write_exams(source, directory, count):
    """Write `count` exams, each mixing several patients' views: most in `source` have only one breast."""
    rows = read_csv(source / "labels.csv")
    template = make_phantom(0, rows=256)
    for side, view in VIEWS:
        view_rows = [row for row in rows if (row["laterality"], row["view"]) == (side, view)]
        for number, row in enumerate(view_rows[1 : count + 1], start=1):
            if (path := directory / f"{number:04d}" / f"{side}{view}.dcm").exists():
                continue
            image = Image.open(source / row["image"]).convert("F").resize(SIZE, Image.Resampling.BILINEAR)
            dicom = to_dicom(template, row["image"])
            dicom.set_pixel_data(
                (np.asarray(image) * 16).astype(np.uint16), "MONOCHROME2", 12, generate_instance_uid=False
            )
            dicom.PatientID, dicom.ImageLaterality, dicom.ViewPosition = path.parent.name, side, view
            dicom.StudyInstanceUID = uid.generate_uid(entropy_srcs=[path.parent.name])
            dicom.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[row["image"], "series"])
            dicom.ImagerPixelSpacing = [0.07, 0.07]
            path.parent.mkdir(parents=True, exist_ok=True)
            dicom.save_as(path, enforce_file_format=True)
    return sorted(directory.iterdir())[:count]


class MockPacs:
    """A storage SCP that records the received objects and their arrival times."""

    def __init__(self):
        self.objects, self.scores, self.last_received = collections.defaultdict(list), {}, {}
        self.entity = AE("PACS")
        self.entity.supported_contexts = AllStoragePresentationContexts
        server = self.entity.start_server(
            ("127.0.0.1", 0), False, None, [(evt.EVT_C_STORE, self.handle_store)]
        )
        self.port = server.server_address[1]

    def handle_store(self, event):
        result = event.dataset
        self.objects[result.PatientID].append(result.SOPInstanceUID)
        self.last_received[result.PatientID] = time.monotonic()
        for item in result.ContentSequence[2].ContentSequence if result.Modality == "SR" else []:
            if item.ValueType == "NUM":
                self.scores[result.PatientID] = item.MeasuredValueSequence[0].NumericValue / 100
        return 0

    def has_results(self, exam):
        return len(set(self.objects.get(exam.name, ()))) >= 3


def send_exam(exam, port):
    """Send `exam` to `port`, retrying like a modality until every file is acknowledged."""
    command = ["storescu", "--required", "--max-send-pdu", "131072", "127.0.0.1", str(port), *exam.iterdir()]
    while subprocess.run(command, capture_output=True).returncode:
        time.sleep(0.5)
    return time.monotonic()


def get_total_memory_mb(process):
    """Return the total RSS of `process` and its reader processes, in MB."""
    total = read_memory_mb(process.pid, "VmRSS")
    for children in Path(f"/proc/{process.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # a thread may have ended
            total += sum(read_memory_mb(child, "VmRSS") for child in children.read_text().split())
    return total


def main(data, out, exams):
    directories = write_exams(data / "rsna-screening", out / "exams", exams + SINGLE_EXAM_COUNT)
    load_exams, single_exams, pacs = directories[:exams], directories[exams:], MockPacs()
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [*PROGRAM, "listen", f"--port={port}", f"--spool={out / f'spool-{port}'}"]
    command += [f"--send=PACS@127.0.0.1:{pacs.port}", f"--quiet-seconds={QUIET_SECONDS}"]
    listener, kills, memory, start = subprocess.Popen(command), list(KILL_FRACTIONS), [], time.monotonic()
    try:
        with ThreadPoolExecutor(SENDER_COUNT) as senders:
            futures = [senders.submit(send_exam, exam, port) for exam in load_exams]
            while not all(map(pacs.has_results, load_exams)):
                time.sleep(0.5)
                memory.append(get_total_memory_mb(listener))
                # The first kill occurs while receiving images, the second while sending results.
                done_count = sum(item.done() for item in futures) if len(kills) == 2 else len(pacs.objects)
                if kills and done_count >= kills[0] * exams:
                    listener.kill()
                    listener.wait()
                    listener, kills, memory = subprocess.Popen(command), kills[1:], []
        minutes, delays = (time.monotonic() - start) / 60, []
        for exam in single_exams:
            due_time = send_exam(exam, port) + QUIET_SECONDS
            while not pacs.has_results(exam):
                time.sleep(0.05)
            delays.append(pacs.last_received[exam.name] - due_time)
    finally:
        listener.terminate()
        listener.wait()
        pacs.entity.shutdown()
    table = subprocess.run(
        [*PROGRAM, "predict", *directories, "--by=patient"], stdout=subprocess.PIPE, text=True
    )
    expected = {row["patient_id"]: row["p_suspicious"] for row in csv.DictReader(table.stdout.splitlines())}
    differences = [abs(pacs.scores[name] - float(score)) for name, score in expected.items() if score]
    objects = [pacs.objects[exam.name] for exam in load_exams]
    print(f"{exams} exams in {minutes:.1f} min, with {len(KILL_FRACTIONS) - len(kills)} kills")
    print(f"Exams with exactly one result: {sum(len(set(item)) == 3 for item in objects)}")
    print(f"Objects sent again under the same UID: {sum(len(item) - len(set(item)) for item in objects)}")
    print(
        f"Scores: {len(pacs.scores)}, predict's: {len(differences)}, apart by {max(differences):.1e} at most"
    )
    print(
        "MB in each fifth after the last kill:", *(f"{max(part):.0f}" for part in np.array_split(memory, 5))
    )
    print(
        f"Seconds from quiet time to delivery: median {statistics.median(delays):.2f}, most {max(delays):.2f}"
    )
    print(f"Images left in the spool: {len(list((out / f'spool-{port}').rglob('*.dcm')))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--exams", type=int, default=200)
    main(**vars(parser.parse_args()))
