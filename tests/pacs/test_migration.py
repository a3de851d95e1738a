import json
import re
import tarfile
from pathlib import Path

import pydicom
import pytest

from exams import find_items, get_score

from .harness import get_marked_views, make_image


@pytest.fixture
def old_site(site):
    """A site on a spool of format 1, whose records name the site's destination."""
    site.stop()
    (site.spool / ".secret").unlink()
    with tarfile.open(Path(__file__).with_name("spool_format_1.tar.xz")) as archive:
        archive.extractall(site.spool.parent, filter="data")
    for path in site.spool.rglob("*.json"):
        assert json.loads(path.read_text())["format"] == 1
        path.write_text(re.sub(r"127.0.0.1:\d+", f"127.0.0.1:{site.pacs.port}", path.read_text()))
    return site


def test_waiting_images_outboxes_and_records_of_format_1_are_all_used(old_site, pacs):
    (pending,) = map(pydicom.dcmread, old_site.spool.rglob("mammo-tf-*.dcm"))
    old_site.start()
    old_site.run_due_work()
    assert [dicom for dicom in pacs.stored if dicom.PatientID == "outbox"] == [pending]
    assert [(dicom.PatientID, get_score(dicom)) for dicom in pacs.get_stored()] == [
        ("waiting", pytest.approx(0.9))
    ]
    assert old_site.list_dicom_files() == [] and not list(old_site.spool.rglob("next-*"))
    for patient, number in (("delivered", 2), ("outbox", 3)):
        (report,) = old_site.process(make_image("RMLO", patient=patient))
        assert (report.InstanceNumber, get_score(report)) == (number, pytest.approx(0.9))
        assert len(find_items(report, "Image Library")[0].ContentSequence) == 3
        assert get_marked_views(report) == [("L", make_image("LCC", patient=patient).SOPInstanceUID)]
        assert "There is no picture of Left CC." in pacs.get_stored("MG")[-1].ImageComments
    assert pacs.get_stored("PR")[-1].RelatedSeriesSequence[0].SeriesInstanceUID == pending.SeriesInstanceUID
    corrected = make_image("LCC", 0.9, patient="delivered", ImageLaterality="R")
    (report,) = old_site.process(corrected)
    assert get_marked_views(report) == [("R", corrected.SOPInstanceUID)]
    assert get_score(report) == pytest.approx(0.5)  # the mean, to which that model's threshold was fitted
    assert "damaged" not in old_site.read_log()
