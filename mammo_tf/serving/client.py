"""The gRPC client for TensorFlow Serving or `serve`. Never imports TensorFlow."""

import copy
import json
import math
import random
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from typing_extensions import override

from mammo_tf.errors import ImageError, InputError, MammoError, RetryableError
from mammo_tf.serving import protocol, wire
from mammo_tf.serving.tls import Tls

# isort: split
import grpc

DEFAULT_TIMEOUT_SECONDS = 120.0
_CONNECT_TIMEOUT_SECONDS = 10
# Exponential backoff for a server whose thread pool is full.
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, _OVERLOAD_TIMEOUT_SECONDS = 0.1, 4.0, 30.0
# Predict is idempotent, so it is retried during a server restart, within the original deadline.
# Other errors are not: an invalid image would fail again, and retrying a timeout would add load.
_RETRY_POLICY = {
    "maxAttempts": 5,
    "initialBackoff": "0.5s",
    "maxBackoff": "8s",
    "backoffMultiplier": 2.5,
    "retryableStatusCodes": ["UNAVAILABLE"],
}
_METHOD_CONFIG = {"name": [{"service": wire.SERVICE, "method": "Predict"}], "retryPolicy": _RETRY_POLICY}
_CHANNEL_OPTIONS = {
    "grpc.enable_http_proxy": 0,  # patient data must not pass through an HTTP proxy
    "grpc.service_config": json.dumps({"methodConfig": [_METHOD_CONFIG]}),
    "grpc.per_rpc_retry_buffer_size": protocol.MAX_REQUEST_BYTES,  # the default limits retries to 256 KiB
}


def _is_overload(error: grpc.RpcError) -> bool:
    """Return whether `error` indicates overload. An oversized message has the same status code."""
    is_too_large = "larger than max" in (error.details() or "")
    return bool(error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and not is_too_large)


class RemoteModel(protocol.Model):
    """A served model, pinned to the version that was the latest at construction."""

    def __init__(
        self,
        address: str,
        name: str | None = None,
        tls: Tls | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        host, _, port = address.rpartition(":")
        if not host or "/" in host or not port.isdecimal():
            raise InputError(f"--server must be HOST:PORT, such as localhost:8500, got {address!r}.")
        if not 0 < timeout < math.inf:
            raise InputError(f"--timeout must be a finite number of seconds above 0, got {timeout}.")
        self._address, self.name, self._timeout = address, name or protocol.DEFAULT_MODEL_NAME, timeout
        options = list(_CHANNEL_OPTIONS.items())
        if tls:
            channel = grpc.secure_channel(address, tls.create_client_credentials(), options)
        else:
            channel = grpc.insecure_channel(address, options)
        self._predict = channel.unary_unary(f"/{wire.SERVICE}/Predict")
        self._get_metadata = channel.unary_unary(f"/{wire.SERVICE}/GetModelMetadata")
        self._calls: set[grpc.Future] = set()
        self._cancel_event = threading.Event()
        self._pin_latest_version(allow_rename=not name)

    def __str__(self) -> str:
        return f"version {self.version} of {self.name} at {self._address}"

    @override
    def get_latest_version(self) -> Self:
        clone = copy.copy(self)  # shares the channel
        clone._cancel_event = threading.Event()
        clone._pin_latest_version(allow_rename=False)
        return clone

    def _pin_latest_version(self, *, allow_rename: bool) -> None:
        request = wire.encode_metadata_request(self.name)
        try:
            response = self._call_with_backoff(self._get_metadata, request, _CONNECT_TIMEOUT_SECONDS)
            self.version, self.signatures = wire.decode_metadata_response(response)
        except grpc.RpcError as error:
            served_name = dict(error.trailing_metadata() or ()).get(protocol.SERVED_NAME_KEY)
            if not (allow_rename and served_name):
                raise self._convert_error(error, _CONNECT_TIMEOUT_SECONDS) from error
            self.name = served_name.decode()
            self._pin_latest_version(allow_rename=False)

    @override
    def run(self, signature: str, inputs: Mapping[str, Any]) -> protocol.Outputs:
        request = wire.encode_predict_request(self.name, signature, inputs, self.version)
        try:
            response = self._call_with_backoff(self._predict, request, self._timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND:
                raise RetryableError(f"{self} is no longer served; run the command again") from error
            raise self._convert_error(error, self._timeout) from error
        return wire.decode_predict_response(response)

    def _call_with_backoff(
        self, method: grpc.UnaryUnaryMultiCallable, request: bytes, timeout: float
    ) -> bytes:
        """Call `method`, retrying with exponential backoff while the server is overloaded."""
        start, delay = time.monotonic(), _MIN_BACKOFF_SECONDS
        while True:
            # A KeyboardInterrupt inside `future` leaves a call that no thread polls, which blocks the exit.
            with ThreadPoolExecutor(1) as executor:
                call = executor.submit(method.future, request, timeout - (time.monotonic() - start)).result()
            self._calls.add(call)
            try:
                return bytes(call.result())
            except grpc.RpcError as error:
                is_timed_out = time.monotonic() - start + 2 * delay > min(timeout, _OVERLOAD_TIMEOUT_SECONDS)
                should_retry = _is_overload(error) and not is_timed_out
                if not should_retry or self._cancel_event.wait(delay * random.uniform(0.5, 1)):
                    raise
            finally:
                call.cancel()  # after a KeyboardInterrupt; the channel would wait for the call at exit
                self._calls.remove(call)
            delay = min(2 * delay, _MAX_BACKOFF_SECONDS)

    @override
    def cancel(self) -> None:
        self._cancel_event.set()
        for call in self._calls.copy():
            call.cancel()

    def _convert_error(self, error: grpc.RpcError, timeout: float) -> MammoError:
        address, reason = self._address, protocol.parse_rejection_reason(error.details() or "")
        match error.code():
            case grpc.StatusCode.RESOURCE_EXHAUSTED if _is_overload(error):
                return RetryableError(
                    f"the server at {address} is overloaded; try again with a lower --in-flight"
                )
            case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.RESOURCE_EXHAUSTED:
                return ImageError(reason or "the server rejected it and gave no reason")
            case grpc.StatusCode.NOT_FOUND:
                return InputError(
                    f"{address} serves no model named {self.name!r}. Give its name with --name."
                )
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return MammoError(f"{address} did not respond within {timeout:g} s.")
            case grpc.StatusCode.UNAVAILABLE if "handshake" in error.details().lower():
                return MammoError(
                    f"The TLS handshake with {address} failed. Check that it uses TLS, that its "
                    "certificate matches the host name, and that --ca is correct."
                )
            case grpc.StatusCode.UNAVAILABLE:
                return MammoError(
                    f"No server responds at {address}. Check the address and whether it needs --tls or "
                    "--cert, or run `mammo-tf serve DIR`."
                )
            case code:
                return MammoError(f"{address} returned {code.name}: {reason}")
