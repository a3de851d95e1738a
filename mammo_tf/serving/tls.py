"""TLS configuration for gRPC and DICOM clients and servers."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from mammo_tf.errors import InputError
from mammo_tf.files import AnyPath

os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc


@dataclass(frozen=True)
class Tls:
    """The PEM files for one endpoint of a TLS connection.

    Args:
        ca: The CA certificate that verifies the peer. With None, a client trusts the default root CAs.
        cert: This endpoint's certificate.
        key: The private key of `cert`.

    Raises:
        InputError: If only one of `cert` and `key` is given.

    Example:
        >>> Predictor(server="pacs-models:8443", tls=Tls(ca="ca.pem", cert="me.pem", key="me.key"))
    """

    ca: AnyPath | None = None
    cert: AnyPath | None = None
    key: AnyPath | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InputError("--cert and --key must be given together.")

    def create_client_credentials(self) -> grpc.ChannelCredentials:
        """Return gRPC channel credentials.

        Raises:
            InputError: If a file is not a PEM file.
        """
        return grpc.ssl_channel_credentials(_read_pem(self.ca), _read_pem(self.key), _read_pem(self.cert))

    def create_server_credentials(self) -> grpc.ServerCredentials:
        """Return gRPC server credentials. With `ca`, clients need a certificate signed by it.

        Raises:
            InputError: If `cert` is None, or a file is not a PEM file.
        """
        self._require_certificate()
        key_pair = _read_pem(self.key), _read_pem(self.cert)
        return grpc.ssl_server_credentials([key_pair], _read_pem(self.ca), self.ca is not None)

    def create_client_context(self) -> ssl.SSLContext:
        """Return the SSL context for a DICOM client.

        Raises:
            InputError: If a file is invalid, or `key` does not match `cert`.
        """
        context = self._load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        if self.ca is None:
            context.load_default_certs()
        return context

    def configure_server_context(self, context: ssl.SSLContext) -> ssl.SSLContext:
        """Configure and return a DICOM server's context. With `ca`, clients need a certificate signed by it.

        Args:
            context: An SSL context with PROTOCOL_TLS_SERVER, which is modified in place.

        Raises:
            InputError: If `cert` is None, a file is invalid, or `key` does not match `cert`.
        """
        self._require_certificate()
        context.verify_mode = ssl.CERT_NONE if self.ca is None else ssl.CERT_REQUIRED
        return self._load_certificates(context)

    def _require_certificate(self) -> None:
        if self.cert is None:
            raise InputError("A server needs --cert and --key for TLS.")

    def _load_certificates(self, context: ssl.SSLContext) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        files = ", ".join(str(path) for path in (self.ca, self.cert, self.key) if _read_pem(path))
        try:
            if self.ca is not None:
                context.load_verify_locations(self.ca)
            if self.cert is not None:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            raise InputError(f"TLS cannot be set up with {files}: {error.reason or error}.") from None
        return context


def _read_pem(path: AnyPath | None) -> bytes | None:
    if path is None:
        return None
    if not Path(path).is_file() or b"-----BEGIN " not in (content := Path(path).read_bytes()):
        raise InputError(f"{path} is not a PEM file.")
    return content
