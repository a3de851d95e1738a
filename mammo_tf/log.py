"""The `mammo_tf` logger, which prints every message on standard error unless the caller configures it."""

import logging

# Values for the `extra` argument of a logging call. NO_WRAP is for log lines and commands to copy.
BOLD, NO_WRAP = {"style": "bold"}, {"no_wrap": True}
_STYLE_BY_LEVEL = {logging.WARNING: "yellow", logging.ERROR: "red"}


class _ConsoleHandler(logging.Handler):
    """Prints records above any active progress bar. Lines are wrapped only on a terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        from mammo_tf.progress import console  # imports rich, which would slow down --help

        style = getattr(record, "style", _STYLE_BY_LEVEL.get(record.levelno))
        no_wrap = getattr(record, "no_wrap", not console.is_terminal)
        console.print(self.format(record), style=style, soft_wrap=no_wrap)


logger = logging.getLogger("mammo_tf")
logger.setLevel(logger.level or logging.INFO)
if not logger.handlers:
    logger.addHandler(_ConsoleHandler())
    logger.propagate = False  # a handler of the root logger would print each message again
