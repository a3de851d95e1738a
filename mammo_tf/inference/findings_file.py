"""The CSV file that `predict --findings` writes."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from mammo_tf.files import check_replaceable, write_csv
from mammo_tf.inference.predictions import Prediction

_HEADER = ("image", "rank", "kind", "x0", "y0", "x1", "y1", "score", "shown")


def check_findings_file(path: Path) -> None:
    """Raise InputError if `path` exists and is not a findings file."""
    check_replaceable(path, ",".join(_HEADER) + "\n", "--findings")


def tee_findings(path: Path, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """Yield `predictions` unchanged, then write their findings to `path`."""
    rows: list[tuple[object, ...]] = []
    for prediction in predictions:
        image = str(prediction.image)
        for rank, finding in enumerate(prediction.findings, start=1):
            rows.append((image, rank, finding.kind, *finding.box, finding.score, finding.shown))
        yield prediction
    write_csv(path, _HEADER, rows)
