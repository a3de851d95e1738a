"""Parsers of option values, for argparse's `type`."""

import argparse


def parse_pair(text: str) -> tuple[str, str]:
    """Parse NAME=VALUE."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not (key and separator and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return key, value


def parse_port(text: str) -> int:
    """Parse a TCP port number."""
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def parse_ratio(text: str) -> tuple[int, int]:
    """Parse A:B as two positive integers."""
    parts = text.split(":")
    if len(parts) != 2 or not all(part.isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a ratio such as 7:3")
    return int(parts[0]), int(parts[1])


def parse_fraction(text: str) -> float:
    """Parse a fraction in (0, 1), or a percentage."""
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = 0
    value /= 100 if text.endswith("%") else 1
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be above 0 and below 1, such as 0.9 or 90%")
    return value


def parse_count(text: str) -> int:
    """Parse an integer from 1 to 1000."""
    if not text.isdecimal() or not 1 <= int(text) <= 1000:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to 1000")
    return int(text)
