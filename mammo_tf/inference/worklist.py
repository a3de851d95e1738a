"""The worklist: a self-contained HTML page of exams, sorted by descending suspicion."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from mammo_tf.files import AnyPath, check_replaceable, open_private_file
from mammo_tf.inference.exam_results import ExamResult, ScoredFiles
from mammo_tf.inference.predictions import RESEARCH_DISCLAIMER
from mammo_tf.reporting.marks import COLOURS, Box, get_line_height
from mammo_tf.reporting.overlay import FONT_SCALE

_FILE_PREFIX = "<!doctype html><!-- mammo-tf worklist -->"


def check_worklist_file(path: Path) -> None:
    """Raise InputError if `path` exists and is not a worklist."""
    check_replaceable(path, _FILE_PREFIX, "--worklist")


def write_worklist(scored: ScoredFiles, path: AnyPath) -> None:
    """Write the worklist, readable only by its owner. It contains no patient names or file names.

    Args:
        scored: The result of `Predictor.predict_exams`.
        path: The output HTML file.

    Raises:
        InputError: If `path` exists and is not a worklist.

    Example:
        >>> write_worklist(Predictor().predict_exams("exams/"), "worklist.html")
    """
    check_worklist_file(Path(path))
    files = resources.files(__package__)
    script = (files / "worklist.js").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"base64": _encode_base64, "box_css": _format_box_css}
    page = environment.from_string((files / "worklist.html.jinja").read_text("utf-8")).stream(
        file_prefix=_FILE_PREFIX,
        exams=sorted(scored.get_exam_results(), key=_get_sort_key),
        model=scored.model,
        disclaimers=[RESEARCH_DISCLAIMER, scored.model.calibration_note],
        colours=COLOURS,
        line_height=get_line_height,
        font_fraction=FONT_SCALE,
        script=script,
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
    )
    with open_private_file(Path(path)) as stream:
        page.dump(stream, "utf-8", "backslashreplace")


def _get_sort_key(exam: ExamResult) -> tuple[bool, bool, float]:
    """Sort unscored exams first, as they are not known to be normal."""
    is_scored = not exam.aggregate.error
    return is_scored, not exam.has_marks, -exam.aggregate.score if is_scored else 0


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _format_box_css(box: Box, size: Sequence[float] = (1, 1)) -> str:
    (x0, y0, x1, y1), (width, height) = box, size
    position = f"left:{x0 / width:.2%};top:{y0 / height:.2%};"
    return f"{position}width:{(x1 - x0) / width:.2%};height:{(y1 - y0) / height:.2%};"
