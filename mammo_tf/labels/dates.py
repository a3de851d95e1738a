"""Parsing of exam dates in sheets and DICOM headers."""

import datetime
import functools
import re
from collections.abc import Iterable

_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y%m%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d-%b-%Y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y"),
)


@functools.lru_cache(maxsize=2**16)
def _parse_date(text: str, date_format: str) -> str | None:
    date_text = re.split(r" |(?<=\d)T", text)[0]  # the T of ISO 8601, not that of OCT
    if date_format == "%Y%m%d" and len(date_text) != 8:  # strptime would read 201011 as a day
        return None
    try:
        return datetime.datetime.strptime(date_text, date_format).date().isoformat()
    except ValueError:
        return None


def format_dicom_date(text: str) -> str:
    """Format the DICOM date `text` as YYYY-MM-DD, or return it unchanged if it is invalid."""
    return _parse_date(re.sub(r"\D", "", text), "%Y%m%d") or text


class SheetDateParser:
    """Parses the dates of one sheet, using the formats that match all of its `texts`."""

    def __init__(self, texts: Iterable[str]) -> None:
        dates = set(texts) - {""}
        matching_formats = [item for item in _DATE_FORMATS if all(_parse_date(text, item) for text in dates)]
        self._formats = matching_formats or _DATE_FORMATS

    def parse_candidates(self, text: str) -> set[str]:
        """Return every date that `text` may denote, as YYYY-MM-DD. Day and month may be in either order."""
        return set(filter(None, (_parse_date(text, date_format) for date_format in self._formats)))

    def resolve_date(self, text: str, dicom_date: str) -> str:
        """Resolve `text` to one date, preferring `dicom_date`. Ambiguous `text` is kept as an exam key."""
        candidates = self.parse_candidates(text)
        if dicom_date in candidates:
            return dicom_date
        return candidates.pop() if len(candidates) == 1 else text
