"""Scoring of a spooled study's images, and creation of its result objects."""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pydicom import Dataset

from mammo_tf.errors import ImageError, MammoError
from mammo_tf.inference.case_metadata import build_cases
from mammo_tf.inference.exam_results import ExamResult, ViewResult, get_prediction
from mammo_tf.inference.predictions import ModelDescription
from mammo_tf.inference.scorer import Scorer, Task, predict_cases
from mammo_tf.pacs import results
from mammo_tf.pacs.corrections import add_view
from mammo_tf.pacs.mixed_models import combine_views
from mammo_tf.pacs.ownership import OwnershipIndex
from mammo_tf.pacs.record import Delivery, PatientExam, Record, StoredView, compute_keyed_digest
from mammo_tf.pacs.sources import Patient, ResultImage, read_source
from mammo_tf.pacs.spool import OVERSIZED_SUFFIX, ExamDirectory
from mammo_tf.reading.header import Header
from mammo_tf.reading.mammogram import MAX_FILE_BYTES
from mammo_tf.reading.workers import get_reader_pool

# A result needs the patient's name, which only images have.
_RESEND_ADVICE = "If others remain with the former patient, send one again to replace their result"


def score_exam(
    directory: ExamDirectory,
    record: Record,
    scorer: Scorer,
    model: ModelDescription,
    fallback_spacing_mm: float | None,
) -> tuple[dict[str, Dataset], list[str]]:
    """Score the pending images in `directory` and update `record`, which the caller commits.

    Returns:
        The objects to send by file name, and the messages to log.
    """
    paths = directory.list_images()
    record.scored_images = [path.name for path in paths]
    template = Task(fallback_spacing_mm=fallback_spacing_mm, with_identity=True, with_view_image=True)
    new_views = list(_score_images(paths, scorer, model, template, directory.secret))
    pixel_identities = {view.case.path: identity for view, identity in new_views}
    previous_counts = {exam: len(exam.views) for exam in record.exams}
    owners, messages = OwnershipIndex(directory.path.parent), []
    for exam in record.exams:
        exam.views = [view for view in exam.views if not owners.has_moved(view)]
        for view in exam.views:
            if (view.model.digest, view.model.threshold) == (model.digest, model.threshold):
                view.model = model
    for view, _ in new_views:
        if view.is_scored and (previous_owner := owners.claim_view(view)):
            messages.append(f"an image has moved here from {previous_owner}. {_RESEND_ADVICE}")
        if owners.has_moved(view):  # its correction arrived later, but was scored first
            messages.append("an image is not used, because it has since arrived for another patient or study")
        elif view.case.shows_breast:
            add_view(record.exams, view)
    objects: dict[str, Dataset] = {}
    for exam in record.exams:
        if new_paths := [view.case.path for view in exam.views if view.case.path in pixel_identities]:
            patient = results.read_patients(new_paths[::-1])
            objects |= _update_result(exam, record, directory.secret, model, patient, pixel_identities)
        elif len(exam.views) < previous_counts[exam]:
            messages.append(f"an image has moved to another patient. {_RESEND_ADVICE}")
    if len(record.exams) > max(len(previous_counts), 1):
        messages.append("the study holds images of patients who contradict each other; each gets a result")
    if not any(view.is_scored for view, _ in new_views):
        causes = dict.fromkeys(view.prediction.error for view, _ in new_views)
        messages.append(f"nothing to score in the images that arrived: {'; '.join(causes)}")
    elif not objects:
        messages.append("the images add nothing to the latest result")
    return objects, list(dict.fromkeys(messages))


def _update_result(
    exam: PatientExam,
    record: Record,
    secret: bytes,
    model: ModelDescription,
    patient: Patient,
    pixel_identities: dict[Path, str],
) -> dict[str, Dataset]:
    """Return the objects of `exam` that the destination lacks and that are not yet pending."""
    exam_result = combine_views(exam.views, model)
    views_by_path = {view.case.path: view for view in exam.views}
    pairs = [(view, views_by_path[view.case.path]) for view in exam_result.views]
    images = [ResultImage(view, stored.source, stored.model) for view, stored in pairs]
    contributions = [
        (results.describe_view(image), view.prediction.identity, stored.attributes_digest)
        for image, (view, stored) in zip(images, pairs, strict=True)
    ]
    inputs = json.dumps([sorted(contributions), sorted(exam_result.problems)])
    fingerprint = compute_keyed_digest(secret, inputs)
    if exam.result is None or fingerprint != exam.fingerprint:
        if exam.result:  # with a reused key, the destination would keep the intermediate result
            exam.result = results.ResultId(secrets.token_hex(32), exam.result.number + 1)
        else:
            key = _choose_first_key(exam_result, images, patient, pixel_identities, record)
            exam.result = results.ResultId(key)
        exam.fingerprint, exam.replaced, exam.delivery = fingerprint, dict(exam.at_destination), Delivery()
    elif not exam.delivery.given_up:
        return {}
    delivery = exam.delivery
    objects = results.build_result_objects(exam_result, images, patient, exam.result, exam.replaced)
    for name in (*delivery.stored, *delivery.pending):
        objects.pop(name, None)
    delivery.pending |= dict.fromkeys(objects, 0)
    delivery.given_up = []
    return objects


def _choose_first_key(
    exam: ExamResult,
    images: Sequence[ResultImage],
    patient: Patient,
    pixel_identities: dict[Path, str],
    record: Record,
) -> str:
    """Return the key that `predict --dicom` uses, unless an earlier result may already have had it."""
    if any(patient_exam.result for patient_exam in record.exams):
        return secrets.token_hex(32)
    unkeyed_images = [
        image._replace(view=ViewResult(case, replace(prediction, identity=pixel_identities[case.path])))
        for image in images
        for case, prediction in [image.view]
    ]
    key = results.compute_result_key(exam, unkeyed_images, patient)
    return key if record.expired_key in ("", key) else secrets.token_hex(32)


def _score_images(
    paths: Sequence[Path], scorer: Scorer, model: ModelDescription, template: Task, secret: bytes
) -> Iterator[tuple[StoredView, str]]:
    """Yield the view of each file in `paths`, with the unkeyed identity of its pixels."""
    cases = build_cases(paths, None, {})
    for case in cases:
        if case.status == "used" and case.path.name.endswith(OVERSIZED_SUFFIX):
            case.reject(ImageError(f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB"))
    valid_cases = [case for case in cases if case.status == "used"]
    predictions = {p.image: p for p in predict_cases(scorer.predict_tasks, valid_cases, template)}
    for case, source in zip(cases, list(get_reader_pool().map(read_source, paths)), strict=True):
        prediction = get_prediction(case, predictions)
        if prediction.is_retryable or isinstance(source, ImageError):
            raise MammoError(prediction.error or str(source))
        view = StoredView(
            replace(case, header=Header(), identity=""),
            replace(prediction, identity=compute_keyed_digest(secret, prediction.identity)),
            source,
            model,
            case.header.patient.to_keyed(secret),
            compute_keyed_digest(secret, json.dumps(results.read_patients([case.path]))),
        )
        yield view, prediction.identity
