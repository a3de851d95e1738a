"""Allocator settings for a process that handles large images in sequence."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
# The last mmap threshold fits the largest image. A glibc with the documented 32 MiB cap keeps the first.
_MALLOPT_OPTIONS = (
    (_ARENA_MAX, 1),
    (_TRIM_THRESHOLD, 2**29),
    (_MMAP_THRESHOLD, 2**25),
    (_MMAP_THRESHOLD, 2**27),
)


def reuse_freed_memory() -> None:
    """Configure glibc's allocator to retain freed memory. Only the CLI and its workers call this.

    By default glibc returns each image's buffers to the OS, and reallocation takes as long as processing.

    A single arena lets threads reuse each other's freed memory. It must be set before many threads have run.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        for option, value in _MALLOPT_OPTIONS:
            ctypes.CDLL(None).mallopt(option, value)
