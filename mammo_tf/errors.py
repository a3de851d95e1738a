"""Exceptions with a user-facing message and a CLI exit status, and helpers that format such messages."""

from collections.abc import Sequence


class MammoError(Exception):
    """Base class of the package's exceptions: a run or a request failed."""

    exit_status = 1


class InputError(MammoError):
    """An argument is invalid, or the input that it names is unusable."""

    exit_status = 2


class ImageError(MammoError):
    """A single image is unusable. Other images are not affected."""


class RetryableError(ImageError):
    """A server temporarily failed to score a valid image."""


class ExcludedImageError(ImageError):
    """A readable file is not a usable 2-D mammogram."""


class NonBreastImageError(ExcludedImageError):
    """A readable file shows no breast, such as a report, so that its exam is complete without it."""


def join_truncated(names: list[str], max_count: int = 10) -> str:
    """Join the first `max_count` of `names` with commas, and append the number of omitted names."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def join_words(items: Sequence[str], conjunction: str = "and") -> str:
    """Join `items` with commas and a final `conjunction`, as in "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
