import pytest
from pydicom import uid
from pynetdicom import build_context

from mammo_tf.errors import MammoError
from mammo_tf.pacs.delivery import MAX_ABORT_COUNT
from mammo_tf.pacs.peers import Destination
from mammo_tf.pacs.sender import Outcome, Sender, classify_status

from .harness import ABORT, get_description, get_predecessor, make_exam, make_image


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([0x0000, 0x0111, 0xB000, 0xB006, 0xB007], Outcome.STORED),
        ([0xA900, 0xA9FF, 0xC000, 0xC211, 0xCFFF, 0x0117, 0x0122, 0x0124], Outcome.PERMANENT_FAILURE),
        ([0xA700, 0xA7FF, 0x0110, 0x0213, 0x1234], Outcome.TEMPORARY_FAILURE),
    ],
)
def test_statuses_are_permanent_or_temporary(statuses, expected):
    assert set(map(classify_status, statuses)) == {expected}


def test_a_permanently_rejected_object_is_discarded_until_the_exam_is_sent_again(site, pacs):
    pacs.responses["PR"] = 0xA900
    assert len(site.process(*make_exam())) == 1
    assert "Presentation State Storage with the status A900, so that object is given up" in site.read_log()
    assert "stored 2 of the result's 3 objects" in site.read_log()
    assert site.list_dicom_files() == []
    pacs.responses.clear()
    site.process(*make_exam())
    assert [dicom.Modality for dicom in pacs.stored] == ["SR", "MG", "PR"]
    assert pacs.stored[-1].SOPInstanceUID == pacs.received[1].SOPInstanceUID


@pytest.mark.parametrize("response", [0x0122, 0xA700, ABORT])
def test_a_failing_object_blocks_neither_the_others_nor_a_late_cancer(site, pacs, response):
    pacs.responses["PR"] = response
    (first,) = site.process(*make_exam(views=["RCC", "LCC"]))
    (second,) = site.process(make_image("LMLO", 0.9))
    assert ": normal." in get_description(first) and ": suspicious." in get_description(second)
    assert get_predecessor(second) == first.SOPInstanceUID
    assert len(pacs.get_stored("MG")) == 2
    assert not list(site.spool.rglob("image-*"))
    assert len(site.list_dicom_files()) == (response != 0x0122)
    assert "delivered" not in site.read_log()


def test_an_object_on_which_the_destination_always_aborts_is_discarded(site, pacs):
    pacs.responses["SR"] = ABORT
    site.process(*make_exam())
    for _ in range(MAX_ABORT_COUNT - 1):
        assert len(site.list_dicom_files()) == 1
        site.run_due_work()
    assert site.list_dicom_files() == []
    assert "aborted or timed out on Mammography CAD SR Storage, so that object is given up" in site.read_log()


@pytest.mark.parametrize("response", [0xA700, ABORT])
def test_nothing_is_discarded_while_the_destination_fails_for_every_object(site, pacs, response, monkeypatch):
    monkeypatch.setattr("mammo_tf.pacs.delivery.MAX_ABORT_COUNT", 1)
    pacs.status = response
    site.process(*make_exam(views=["RCC", "LCC"]))
    site.process(make_image("LMLO", 0.9))
    pacs.status = 0
    site.start()
    site.run_due_work()
    (report,) = pacs.get_stored()
    assert ": suspicious." in get_description(report) and "PredecessorDocumentsSequence" not in report
    assert len(pacs.stored) == 3 and site.list_dicom_files() == []
    assert "given up" not in site.read_log()


def test_an_exam_of_which_nothing_arrived_is_not_logged_as_delivered(site, pacs):
    pacs.status = 0xC000
    site.process(*make_exam(views=["RCC", "LCC"]))
    assert "stored none of the result's 3 objects" in site.read_log()
    assert "delivered" not in site.read_log() and site.list_dicom_files() == []
    pacs.status = 0
    site.process(*make_exam(views=["RCC", "LCC"]))
    pacs.responses["SR"] = 0xC000
    site.process(make_image("LMLO", 0.9))
    assert "still shows the SR of an outdated result" in site.read_log()


def test_results_are_delivered_while_scoring_fails(site, pacs, monkeypatch):
    pacs.status = 0xA700
    site.process(make_image("LCC", 0.9))
    pacs.status = 0
    monkeypatch.setattr(site.model, "predict_tasks", lambda _: 1 / 0)
    assert len(site.process(make_image("RCC"))) == 1
    assert "an unexpected ZeroDivisionError" in site.read_log()
    assert len(list(site.spool.rglob("image-*"))) == 1


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("require_called_aet", True, "the called AE title 'WRONG', which --send sets"),
        ("require_calling_aet", ["OTHER"], "the calling AE title 'MAMMO_TF', which --ae-title sets"),
        (
            "supported_contexts",
            [build_context(uid.CTImageStorage)],
            "accepts none of the results' SOP classes",
        ),
    ],
)
def test_a_rejected_association_has_the_destinations_cause(pacs, tmp_path, attribute, value, cause):
    pacs.entity.supported_contexts = []
    pacs.entity.add_supported_context(uid.CTImageStorage)
    setattr(pacs.entity, attribute, value)
    pacs.start()
    with pytest.raises(MammoError, match=cause):
        list(Sender("MAMMO_TF", Destination("WRONG", "127.0.0.1", pacs.port), None).send([tmp_path]))
