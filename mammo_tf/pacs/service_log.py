"""Logging for the listener, whose messages may include untrusted text from the network."""

import logging
import time
import traceback
import warnings
from pathlib import Path

from pynetdicom import _config

from mammo_tf.errors import MammoError
from mammo_tf.log import NO_WRAP, logger


def log_line(message: str) -> None:
    """Log `message` with a timestamp. Control characters are escaped, so quoted text cannot forge a line."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
    logger.info(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", extra=NO_WRAP)


def describe_error(error: Exception) -> str:
    """Return a loggable cause. The message of an unexpected exception may quote a patient's name."""
    if isinstance(error, MammoError | OSError):
        return str(error).rstrip(".")
    frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "mammo_tf" in frame.filename][-1]
    return f"an unexpected {type(error).__name__} in {Path(frame.filename).name}, line {frame.lineno}"


def silence_libraries() -> None:
    """Disable the DICOM libraries' logs and warnings, which quote headers and therefore patients' names."""
    _config.LOG_HANDLER_LEVEL = "none"
    for name in ("pydicom", "pynetdicom", "highdicom"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", module=name)
