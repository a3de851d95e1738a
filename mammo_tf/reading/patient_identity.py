"""The DICOM attributes that distinguish patients. Names and birth dates are kept only as digests."""

import hashlib
import hmac
import re
import unicodedata
from typing import NamedTuple, Self

from pydicom import Dataset

from mammo_tf.reading.exclusion_rules import get_text

_DIGEST_FIELDS = ("family_name", "given_name", "middle_name", "birth_date")


class PatientIdentity(NamedTuple):
    """The patient attributes of a header. An empty field is unknown, and matches any value."""

    patient_id: str = ""
    """As written, with its letter case and leading zeros."""
    issuer: str = ""
    universal_issuer: str = ""
    family_name: str = ""
    given_name: str = ""
    middle_name: str = ""
    birth_date: str = ""

    @classmethod
    def from_dicom(cls, dicom: Dataset) -> Self:
        """Read the identity from the Patient module of `dicom`."""
        qualifiers = dicom.get("IssuerOfPatientIDQualifiersSequence") or [Dataset()]
        # PS3.5 6.2.1: "=" separates the alphabetic, ideographic and phonetic forms of one name.
        name = get_text(dicom, "PatientName").lstrip("^=").partition("=")[0]
        family_name, given_name, middle_name, *_ = map(_compute_digest, f"{name}^^".split("^"))
        return cls(
            get_text(dicom, "PatientID"),
            get_text(dicom, "IssuerOfPatientID").casefold(),
            get_text(qualifiers[0], "UniversalEntityID").casefold(),
            family_name,
            given_name,
            middle_name,
            _compute_digest(get_text(dicom, "PatientBirthDate")),
        )

    def contradicts(self, other: "PatientIdentity") -> bool:
        """Return whether a field has different non-empty values in this identity and `other`."""
        return any(a and b and a != b for a, b in zip(self, other, strict=True))

    def merge(self, other: "PatientIdentity") -> "PatientIdentity":
        """Return this identity with its empty fields filled from `other`."""
        return PatientIdentity._make(a or b for a, b in zip(self, other, strict=True))

    def to_keyed(self, secret: bytes) -> Self:
        """Return a copy for storage, with digests keyed by `secret` to prevent dictionary attacks."""
        digests = {name: value.encode() for name in _DIGEST_FIELDS if (value := getattr(self, name))}
        return self._replace(**{name: hmac.digest(secret, digests[name], "sha256").hex() for name in digests})


def _compute_digest(value: str) -> str:
    """Hash `value` without its letter case, accents and punctuation. An empty value stays empty."""
    normalized = re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", value).casefold())
    return normalized and hashlib.sha256(normalized.encode()).hexdigest()[:24]
