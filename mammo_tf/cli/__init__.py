"""Command-line interface: argument parsing and output only."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from mammo_tf.cli.arguments import parse_arguments
from mammo_tf.errors import MammoError
from mammo_tf.log import logger

_INTERRUPTED_EXIT_STATUS = 130
_GC_THRESHOLD = 50_000
_MODULE_BY_COMMAND = dict.fromkeys(("preview", "locate", "features"), "image_commands") | dict.fromkeys(
    ("inspect", "compare", "cache", "rollback", "phantoms", "serving_files"), "utility_commands"
)


def start(command: Sequence[str] = ()) -> int:
    """Configure the allocator and garbage collector, then run `main`. Only for process entry points."""
    from mammo_tf.memory import reuse_freed_memory

    reuse_freed_memory()
    # TensorFlow creates a million long-lived objects, which the collector would scan often, and at exit.
    gc.set_threshold(_GC_THRESHOLD)
    status = main([*command, *sys.argv[1:]])
    gc.freeze()
    return status


def main(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`, and return its exit status."""
    options = parse_arguments(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    command = options.pop("command").replace("-", "_")
    module = _MODULE_BY_COMMAND.get(command, "commands")
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        status: int = getattr(importlib.import_module(f"{__name__}.{module}"), f"run_{command}")(**options)
        sys.stdout.flush()
        return status
    except MammoError as error:
        logger.error(f"Error: {error}")
        return error.exit_status
    except BrokenPipeError:  # e.g. `| head`; avoid a second error when stdout is flushed at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        logger.error(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        logger.info("Stopped.")
        return _INTERRUPTED_EXIT_STATUS
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
