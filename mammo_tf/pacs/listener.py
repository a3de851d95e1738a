"""The DICOM listener: receives exams, scores each after its quiet period, and sends the results."""

import functools
import math
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mammo_tf.errors import InputError, MammoError
from mammo_tf.inference.predictions import ModelDescription
from mammo_tf.inference.predictor import Predictor
from mammo_tf.inference.scorer import Scorer
from mammo_tf.pacs.delivery import deliver_results
from mammo_tf.pacs.exam_scoring import score_exam
from mammo_tf.pacs.peers import Caller, Destination, validate_ae_title
from mammo_tf.pacs.receiver import Receiver, ServerContext, validate_bind_host
from mammo_tf.pacs.sender import Sender
from mammo_tf.pacs.service_log import describe_error, log_line, silence_libraries
from mammo_tf.pacs.spool import ExamDirectory, Spool
from mammo_tf.reading.mammogram import check_spacing
from mammo_tf.serving.tls import Tls

_WORKER_COUNT = 2  # one is sent while the other is scored
_MAX_BACKOFF_SECONDS, _PURGE_SECONDS = 15, 3600


class Listener:
    """A DICOM service that runs from construction until `stop`.

    Args:
        spool: The directory that stores images until they are scored, and results until they are delivered.
        send: AE@HOST:PORT of the destination.
        connect: Creates the Predictor. It is called again after a model server failure.
        allow: AE@HOST of each permitted caller. Required unless `host` is a loopback address.
        quiet_seconds: The delay between an exam's last received image and its scoring.
        tls: The certificates for incoming connections. With None, images arrive unencrypted.
        send_tls: The certificates for connections to the destination.
    """

    def __init__(
        self,
        spool: Path,
        send: str,
        connect: Callable[[], Predictor] = Predictor,
        *,
        host: str = "127.0.0.1",
        port: int = 11112,
        ae_title: str = "MAMMO_TF",
        allow: Sequence[str] = (),
        quiet_seconds: float = 30,
        pixel_spacing_mm: float | None = None,
        tls: Tls | None = None,
        send_tls: Tls | None = None,
    ) -> None:
        title, callers = validate_ae_title(ae_title), list(map(Caller.parse, allow))
        validate_bind_host(host, callers)
        check_spacing(pixel_spacing_mm)
        if not 0 <= quiet_seconds < math.inf:
            raise InputError(f"--quiet-seconds must be finite and at least 0, got {quiet_seconds}.")
        client_context = send_tls.create_client_context() if send_tls else None
        self._sender = Sender(title, Destination.parse(send), client_context)
        context = tls.configure_server_context(ServerContext(ssl.PROTOCOL_TLS_SERVER)) if tls else None
        self._quiet_seconds, self._spacing_mm, self._connect = quiet_seconds, pixel_spacing_mm, connect
        self._predictor: Predictor | None = None
        self._descriptions: dict[int | None, ModelDescription] = {}
        self._due_times: dict[Path, float] = {}
        self._active_exams: set[Path] = set()
        self._failures: dict[Path, tuple[int, str]] = {}
        self._condition, self._stop_event = threading.Condition(), threading.Event()
        silence_libraries()
        self._spool = Spool(spool)
        try:
            self._check_model()
            backlog = [exam.path for exam in self._spool.list_exams() if exam.has_work]
            hooks = self._schedule_exam, self._postpone_exam
            self._receiver = Receiver(
                self._spool, *hooks, address=(host, port), title=title, callers=callers, tls=context
            )
        except BaseException:
            self._spool.close()
            raise
        self.port = self._receiver.port
        log_line(f"Listening as {title} at {host}:{self.port}. Results go to {self._sender.destination}.")
        if backlog:
            log_line(f"Exams left in the spool: {len(backlog)}.")
        for exam_path in backlog:  # restart the quiet period, as a transfer may have been interrupted
            self._schedule_exam(exam_path)
        targets = [self._run_worker] * _WORKER_COUNT + [self._run_purge_loop]
        self._threads = [threading.Thread(target=target) for target in targets]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stop receiving and wait for the active exams. Pending exams stay in the spool."""
        with self._condition:
            self._stop_event.set()
            self._condition.notify_all()
        self._receiver.stop()
        for thread in self._threads:
            thread.join()
        self._spool.close()

    def _check_model(self) -> None:
        try:
            self._get_model()
        except InputError:
            raise
        except MammoError as error:
            log_line(f"{error} Exams will wait in the spool.")

    def _get_model(self) -> tuple[Scorer, ModelDescription]:
        predictor = self._predictor = self._predictor or self._connect()
        scorer = predictor.get_latest_scorer()
        if (model := self._descriptions.get(scorer.model.version)) is None:
            model = scorer.describe_model()
            model.require_findings()
            model.require_ordered_classes()
            self._descriptions[scorer.model.version] = model
            log_line(f"Scoring with the {model}. {model.calibration_note}".strip())
        return scorer, model

    def _schedule_exam(self, exam_path: Path) -> None:
        with self._condition:
            self._due_times[exam_path] = time.monotonic() + self._quiet_seconds
            self._condition.notify_all()

    def _postpone_exam(self, exam_path: Path) -> None:
        """Restart the quiet period of a scheduled exam, as transferring a volume may take longer."""
        with self._condition:
            if exam_path in self._due_times:
                self._due_times[exam_path] = time.monotonic() + self._quiet_seconds

    def _wait_for_exam(self) -> Path | None:
        """Block until an exam is due and return the most overdue one, or None after `stop`."""
        with self._condition:
            while not self._stop_event.is_set():
                queue = [(due, p) for p, due in self._due_times.items() if p not in self._active_exams]
                due_time, exam_path = min(queue, default=(math.inf, None))
                if exam_path and due_time <= time.monotonic():
                    del self._due_times[exam_path]
                    self._active_exams.add(exam_path)
                    return exam_path
                self._condition.wait(min(due_time - time.monotonic(), _PURGE_SECONDS))
        return None

    def _run_worker(self) -> None:
        while exam_path := self._wait_for_exam():
            delay = None
            try:
                self._process_exam(self._spool.get_exam(exam_path))
                self._failures.pop(exam_path, None)
            except Exception as error:  # the worker must survive, and the exam must be retried
                delay = self._record_failure(exam_path, error)
            with self._condition:
                self._active_exams.remove(exam_path)
                if delay:
                    self._due_times.setdefault(exam_path, time.monotonic() + delay)
                self._condition.notify_all()

    def _record_failure(self, exam_path: Path, error: Exception) -> float:
        """Log `error` if its cause has changed, and return the retry delay in seconds."""
        cause = describe_error(error)
        failure_count, logged_cause = self._failures.get(exam_path, (0, ""))
        if cause != logged_cause:
            log_line(f"{exam_path.name}: {cause}. It stays in the spool, and is tried again.")
        self._failures[exam_path] = failure_count + 1, cause
        return float(min(2**failure_count, _MAX_BACKOFF_SECONDS))

    def _process_exam(self, exam: ExamDirectory) -> None:
        """Score `exam` before delivery, so that a result that a late view made stale is not sent."""
        failures = []
        for step in (self._score_exam, functools.partial(deliver_results, sender=self._sender)):
            try:
                step(exam)
            except Exception as error:  # a failure of one step must not block the other
                failures.append(describe_error(error))
        if failures:
            raise MammoError("; ".join(dict.fromkeys(failures)))

    def _score_exam(self, exam: ExamDirectory) -> None:
        if not exam.list_images() or exam.path in self._due_times:
            return
        record = exam.open_record()
        if not exam.list_images():  # they were scored before a crash
            return
        record.set_destination(str(self._sender.destination))
        try:
            objects, messages = score_exam(exam, record, *self._get_model(), self._spacing_mm)
        except MammoError:
            if self._predictor and self._predictor.is_remote:  # reset gRPC's long reconnect backoff
                self._predictor, self._descriptions = None, {}
            raise
        # A signal may have killed a reader process, and so failed a valid image.
        if not self._stop_event.is_set():
            exam.commit(record, objects)
            for message in messages:
                log_line(f"{exam.path.name}: {message}.")

    def _run_purge_loop(self) -> None:
        self._spool.purge_expired_exams()
        while not self._stop_event.wait(_PURGE_SECONDS):
            self._spool.purge_expired_exams()
