"""Parsing and matching of the addresses of remote DICOM application entities."""

import contextlib
import ipaddress
import re
import socket
from typing import NamedTuple, Self

from mammo_tf.errors import InputError

_AE_TITLE_PATTERN = r"[!-\[\]-~][ -\[\]-~]{0,15}"
_AE_TITLE_RULE = "An AE title has 1 to 16 ASCII characters, and no backslash."


def validate_ae_title(title: str) -> str:
    """Return `title` without trailing spaces. Raise an InputError if it is not a valid AE title."""
    if not re.fullmatch(_AE_TITLE_PATTERN, title):
        raise InputError(f"{title!r} is not a valid AE title. {_AE_TITLE_RULE}")
    return title.strip()


def resolve_host(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Return the IP addresses of `host`, or an empty list if it cannot be resolved."""
    with contextlib.suppress(OSError, UnicodeError):
        return [ipaddress.ip_address(info[4][0]) for info in socket.getaddrinfo(host, None)]
    return []


class Destination(NamedTuple):
    """The application entity that receives the results."""

    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text` as AE@HOST:PORT."""
        match = re.fullmatch(r"(.+)@\[?([^\s/\]]+)\]?:(\d{1,5})", text, re.ASCII)
        if not match or not 0 < int(match[3]) < 2**16:
            raise InputError(f"--send must be AE@HOST:PORT, such as PACS@10.0.0.5:104, got {text!r}.")
        return cls(validate_ae_title(match[1]), match[2], int(match[3]))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


class Caller(NamedTuple):
    """An application entity that may send images. An AE title can be forged, so the host must match too."""

    title: str
    host: str
    """A host name, an IP address, or a network such as 10.0.0.0/24."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text` as AE@HOST."""
        title, _, host = text.rpartition("@")
        if not (title and (re.fullmatch(r"[\w.-]+", host) or _parse_network(host))):
            raise InputError(
                f"--allow must be AE@HOST, such as PACS@10.0.0.5 or PACS@10.0.0.0/24, got {text!r}."
            )
        return cls(validate_ae_title(title), host)

    def matches(self, title: str, address: str) -> bool:
        """Return whether `title` and `address` match. The host is resolved each time, as DNS may change."""
        if title.strip() != self.title:
            return False
        caller_ip = ipaddress.ip_address(address)
        allowed = _parse_network(self.host) or resolve_host(self.host)
        return (getattr(caller_ip, "ipv4_mapped", None) or caller_ip) in allowed


def _parse_network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_network(text, strict=False)
    return None
