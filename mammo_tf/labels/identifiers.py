"""Patient and exam ids: normalization, placeholders, and ids that a spreadsheet rounded."""

import re
from collections.abc import Iterable

from mammo_tf.labels.classes import normalize_text

_PLACEHOLDER = re.compile(
    r"\W*|0{2,}|x+|na|n/a|#n/a|nan|none|null|unknown|removed|redacted|anon|anonymous|anonymi[sz]ed|"
    r"de-?identified|patient|patient[ _]?id|no[ _]?id"
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")
_DICOM_UID = re.compile(r"\d+(\.\d+){2,}")
_DOTTED_DATE = re.compile(r"\d\d?\.\d\d?\.(\d\d){1,2}|\d{4}\.\d\d?\.\d\d?")
# An exponent needs a sign or a decimal separator before it, since 12E345 may be a real id.
_SCIENTIFIC = re.compile(r"(\d)(?:[.,](\d+)e\+?|e\+)(\d{1,3})", re.IGNORECASE)
_INTEGER = re.compile(r"0*([1-9]\d*)(?:[.,]0+)?")
# Excel displays 6 significant digits of a number with 12 or more, and stores 15.
_SIGNIFICANT_DIGITS_BY_MIN_LENGTH = {12: 6, 16: 15}
_MIN_ZERO_DIGITS = 6


def to_id_key(identifier: str) -> str:
    """Normalize the case and leading zeros of `identifier`. 1.0 equals 1, but 1,000 and 1.000 do not."""
    text = identifier if _THOUSANDS.fullmatch(identifier) else normalize_text(identifier)
    return text.lstrip("0") or text[:1]


def get_first_valid_id(*candidates: str) -> str:
    """Return the first of `candidates` that is not a placeholder such as "anonymous", or else ""."""
    return next((text for text in candidates if not _PLACEHOLDER.fullmatch(normalize_text(text))), "")


def is_dicom_uid(text: str) -> bool:
    """Return whether `text` is a UID, as opposed to an exam number or a date, which patients may share."""
    return bool(_DICOM_UID.fullmatch(text)) and not _DOTTED_DATE.fullmatch(text)


def find_rounded_ids(ids: Iterable[str]) -> set[str]:
    """Return the `ids` that lost digits, such as 8.80001E+11 or its re-saved form 880001000000.

    A single id may end in zeros by chance, so trailing zeros count only if most long ids have them and
    they total at least _MIN_ZERO_DIGITS.
    """
    distinct_ids = set(ids)
    rounded_ids = {
        text
        for text in distinct_ids
        if (match := _SCIENTIFIC.fullmatch(text)) and len(match[2] or "") < int(match[3])
    }
    digits_by_id = {text: match[1] for text in distinct_ids if (match := _INTEGER.fullmatch(text))}
    for min_length, significant_count in _SIGNIFICANT_DIGITS_BY_MIN_LENGTH.items():
        tails = {text: d[significant_count:] for text, d in digits_by_id.items() if len(d) >= min_length}
        zero_tails = {text: tail for text, tail in tails.items() if not tail.strip("0")}
        if len(zero_tails) > len(tails) / 2 and sum(map(len, zero_tails.values())) >= _MIN_ZERO_DIGITS:
            rounded_ids |= zero_tails.keys()
    return rounded_ids
