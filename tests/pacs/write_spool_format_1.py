"""Writes spool_format_1.tar.xz beside this file, with the code of the release that has spool format 1.

It needs the package of commit a0a7b6d and the test helpers of commit aa8b106, not the current ones.

Usage, in a new directory inside the clone:
    git -C .. archive a0a7b6d mammo_tf | tar -x && git -C .. archive aa8b106 tests | tar -x
    PYTHONPATH=.:tests python -m pacs.write_spool_format_1  # writes tests/pacs/spool_format_1.tar.xz
"""

import tarfile
import tempfile
from pathlib import Path

from exams import until
from mammo_tf.pacs.listener import Listener

from .harness import FakeModel, Pacs, make_exam, make_image, send, wait_for_empty_spool


def write_spool(spool):
    pacs = Pacs()
    pacs.start()

    def run_listener(images, quiet_seconds, wait):
        listener = Listener(
            spool, f"PACS@127.0.0.1:{pacs.port}", FakeModel, port=0, quiet_seconds=quiet_seconds
        )
        send(listener.port, images)
        wait()
        listener.stop()

    delivered = make_exam({"LCC": 0.9}, ["RCC", "LCC"], patient="delivered")
    run_listener([*delivered, make_image("RCC", patient="outbox")], 3, lambda: wait_for_empty_spool(spool))
    pacs.responses["PR"] = 0xA700
    run_listener([make_image("LCC", 0.9, patient="outbox")], 0, lambda: until(lambda: len(pacs.stored) == 8))
    run_listener(make_exam({"RCC": 0.9}, ["RCC", "LCC"], patient="waiting"), 999, lambda: None)
    pacs.entity.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_spool(Path(directory) / "spool")
        with tarfile.open(Path(__file__).with_name("spool_format_1.tar.xz"), "w:xz") as archive:
            archive.add(Path(directory) / "spool", "spool")
