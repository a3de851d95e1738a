"""Delivery of a study's pending result objects, with the retry policy."""

from mammo_tf.errors import MammoError
from mammo_tf.pacs.record import PatientExam, Record
from mammo_tf.pacs.results import get_kind
from mammo_tf.pacs.sender import Attempt, Outcome, Sender
from mammo_tf.pacs.service_log import log_line
from mammo_tf.pacs.spool import ExamDirectory

MAX_ABORT_COUNT = 5


def deliver_results(directory: ExamDirectory, sender: Sender) -> None:
    """Send each pending object in `directory` once. Raise a MammoError if any remains pending."""
    if not directory.has_work:
        return
    record, causes = directory.open_record(), []
    record.set_destination(str(sender.destination))
    for exam in record.exams:
        if exam.delivery.pending:
            causes += _deliver_exam(directory, record, exam, sender)
    if causes:
        raise MammoError("; ".join(dict.fromkeys(causes)))


def _deliver_exam(directory: ExamDirectory, record: Record, exam: PatientExam, sender: Sender) -> list[str]:
    delivery, causes = exam.delivery, []
    # Sort by abort count, so that an object that crashes the destination does not block the others.
    names = sorted(delivery.pending, key=delivery.pending.__getitem__)
    for attempt in sender.send([directory.path / name for name in names]):
        if attempt.outcome is not Outcome.TEMPORARY_FAILURE:
            _apply_attempt(exam, attempt)
            directory.commit(record)
        if attempt.file.name in delivery.pending:
            causes.append(attempt.cause)
        elif attempt.file.name in delivery.given_up:
            log_line(f"{directory.path.name}: {attempt.cause}, so that object is given up.")
    if not delivery.pending:
        log_line(f"{directory.path.name}: {_summarize_delivery(exam, str(sender.destination))}.")
    return causes


def _apply_attempt(exam: PatientExam, attempt: Attempt) -> None:
    delivery, name = exam.delivery, attempt.file.name
    if attempt.outcome is Outcome.ABORTED:
        delivery.pending[name] += 1
        # If no other object got a final status, the fault may be in the destination.
        if delivery.pending[name] < MAX_ABORT_COUNT or not (delivery.stored or delivery.given_up):
            return
    del delivery.pending[name]
    if attempt.outcome is Outcome.STORED:
        assert exam.result
        delivery.stored.append(name)
        exam.at_destination[get_kind(name)] = exam.result
    else:
        delivery.given_up.append(name)


def _summarize_delivery(exam: PatientExam, destination: str) -> str:
    stored_count, given_up_count = len(exam.delivery.stored), len(exam.delivery.given_up)
    if not given_up_count:
        return f"delivered to {destination}"
    object_count = stored_count + given_up_count
    summary = f"{destination} stored {stored_count or 'none'} of the result's {object_count} objects"
    if stale_kinds := [kind for kind, result in exam.at_destination.items() if result != exam.result]:
        summary += f", and still shows the {' and '.join(stale_kinds)} of an outdated result"
    return f"{summary}. Send the exam again to retry"
