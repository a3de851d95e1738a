"""A minimal loopback gRPC server with the RPCs and status codes of TensorFlow Serving."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from typing_extensions import override

from mammo_tf.errors import ImageError, InputError, MammoError
from mammo_tf.framework import tf
from mammo_tf.log import logger
from mammo_tf.serving.apis import apis
from mammo_tf.serving.decoding import MAX_BATCH_SIZE
from mammo_tf.serving.loading import LoadedModel
from mammo_tf.serving.protocol import MAX_REQUEST_BYTES, SERVED_NAME_KEY
from mammo_tf.serving.tls import Tls
from mammo_tf.serving.versions import find_version

# isort: split
import grpc

_POLL_SECONDS = 1
_THREAD_COUNT = 4
_INVALID_ARGUMENT = grpc.StatusCode.INVALID_ARGUMENT


def _load_version(directory: Path) -> LoadedModel:
    model = LoadedModel(directory)
    model.warm_up()
    if model.version is None:
        model.version = 1
    return model


class ModelServer(
    apis.prediction_service_pb2_grpc.PredictionServiceServicer,
    apis.model_service_pb2_grpc.ModelServiceServicer,
):
    """A gRPC server for a version directory, or the latest version in an export directory.

    It runs until `stop`. With `port` 0, it binds a free port.
    """

    def __init__(
        self, directory: Path, *, port: int = 8500, name: str | None = None, tls: Tls | None = None
    ) -> None:
        options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)]
        self._server = grpc.server(ThreadPoolExecutor(_THREAD_COUNT), options=options)
        credentials = tls and tls.create_server_credentials()
        self.model = self._previous = _load_version(directory)
        self.name, address = name or self.model.name, f"127.0.0.1:{port}"
        apis.prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, self._server)
        apis.model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, self._server)
        try:
            if tls:
                bound_port = self._server.add_secure_port(address, credentials)
            else:
                bound_port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            tls_hint = ", or --cert and --key do not match" if tls else ""
            raise InputError(
                f"Port {port} is in use or not allowed{tls_hint}. Choose another with --port."
            ) from error
        self.address = f"127.0.0.1:{bound_port}"
        self._server.start()
        self._stop_event = threading.Event()
        threading.Thread(target=self._poll_versions, args=(directory,), daemon=True).start()

    @property
    def version(self) -> int | None:
        """The version used for requests that specify none."""
        return self.model.version

    def wait(self) -> None:
        """Block until the server stops."""
        self._server.wait_for_termination()

    def stop(self) -> None:
        """Stop the server, after a grace period for in-flight requests."""
        self._stop_event.set()
        self._server.stop(grace=5).wait()

    def _poll_versions(self, directory: Path) -> None:
        """Poll `directory` for new versions. The current one is served until another has loaded."""
        attempted_sizes: object = None
        while not self._stop_event.wait(_POLL_SECONDS):
            try:
                latest_path = find_version(directory)
                # A partially copied version is retried when its file sizes change.
                file_sizes = {path: path.stat().st_size for path in latest_path.rglob("*")}
            except (InputError, OSError):  # the directory may be temporarily unavailable
                continue
            if latest_path == self.model.directory:
                attempted_sizes = None
            elif file_sizes != attempted_sizes:
                try:
                    attempted_sizes = file_sizes
                    self.model, self._previous = _load_version(latest_path), self.model
                    logger.info(f"Now serving version {self.version}.")
                except (MammoError, tf.errors.OpError) as error:
                    logger.warning(f"Still serving version {self.version}: {error}")

    def _find_versions(self, spec: Any, context: grpc.ServicerContext) -> list[LoadedModel]:
        """Return the loaded versions that match `spec`, the default first. Abort the RPC if none does."""
        # A client pinned to the previous version may continue to use it, unless it was rolled back.
        current, previous = self.model, self._previous
        available = [current]
        if previous.version != current.version and previous.directory.exists():
            available.append(previous)
        if not spec.name:
            context.abort(_INVALID_ARGUMENT, "Missing ModelSpec name")
        if spec.version_label:
            context.abort(_INVALID_ARGUMENT, "No version labels are set")
        is_pinned = spec.HasField("version")
        matches = [loaded for loaded in available if not is_pinned or spec.version.value == loaded.version]
        if spec.name != self.name or not matches:
            context.set_trailing_metadata([(SERVED_NAME_KEY, self.name.encode())])
            numbers = " and ".join(f"version {loaded.version}" for loaded in available)
            context.abort(grpc.StatusCode.NOT_FOUND, f"The server has only {numbers} of {self.name}")
        return matches

    def _resolve_model(self, spec: Any, context: grpc.ServicerContext) -> tuple[LoadedModel, Any]:
        model = self._find_versions(spec, context)[0]
        return model, apis.model_pb2.ModelSpec(name=self.name, version={"value": model.version})

    @override
    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        model, spec = self._resolve_model(request.model_spec, context)
        response = apis.predict_pb2.PredictResponse(model_spec=spec)
        name = response.model_spec.signature_name = request.model_spec.signature_name or "serving_default"
        if name not in model.signatures:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "No signature has that name")
        signature = model.signatures[name]
        input_names, output_names = sorted(signature.inputs), sorted(signature.outputs)
        if sorted(request.inputs) != input_names:
            context.abort(_INVALID_ARGUMENT, f"The inputs of {name} are {', '.join(input_names)}")
        requested_names = request.output_filter or output_names
        if len(set(requested_names) & set(output_names)) != len(requested_names):
            context.abort(_INVALID_ARGUMENT, f"The outputs of {name} are {', '.join(output_names)}")
        try:
            dtypes = {key: info.dtype for key, info in signature.inputs.items()}
            inputs = {key: _decode_tensor(key, request.inputs[key], dtypes[key]) for key in dtypes}
            outputs = model.run(name, inputs)
        except ImageError as error:
            context.abort(_INVALID_ARGUMENT, str(error))
        for key in requested_names:
            response.outputs[key].CopyFrom(_encode_tensor(outputs[key]))
        return response

    @override
    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            context.abort(_INVALID_ARGUMENT, "metadata_field must be signature_def")
        messages = apis.get_model_metadata_pb2
        model, spec = self._resolve_model(request.model_spec, context)
        response = messages.GetModelMetadataResponse(model_spec=spec)
        response.metadata["signature_def"].Pack(messages.SignatureDefMap(signature_def=model.signatures))
        return response

    @override
    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:
        statuses: list[dict[str, Any]] = [
            {"version": loaded.version, "state": "AVAILABLE", "status": {}}
            for loaded in self._find_versions(request.model_spec, context)
        ]
        return apis.get_model_status_pb2.GetModelStatusResponse(model_version_status=statuses)


def _decode_tensor(key: str, tensor: Any, dtype: int) -> Any:
    if tensor.dtype != dtype:
        raise ImageError(f"{key} must be {tf.as_dtype(dtype).name}")
    sizes = [dimension.size for dimension in tensor.tensor_shape.dim]
    # A small message can declare any shape, which make_ndarray would fill by repeating the last value.
    if min(sizes, default=0) < 0 or math.prod(sizes) > 2 * MAX_BATCH_SIZE:
        raise ImageError(f"a request must have 1 to {MAX_BATCH_SIZE} images")
    if dtype == tf.string.as_datatype_enum and len(tensor.string_val) != math.prod(sizes):
        raise ImageError(f"the values of {key} do not fit its shape")
    try:
        return tf.make_ndarray(tensor)
    except ValueError as error:
        raise ImageError(f"the values of {key} do not fit its shape") from error


def _encode_tensor(values: Any) -> Any:
    """Return `values` as a TensorProto with typed value fields, as TensorFlow Serving does."""
    tensor = tf.make_tensor_proto(values)
    if tensor.tensor_content:
        tensor.ClearField("tensor_content")
        (tensor.float_val if tensor.dtype == tf.float32 else tensor.int_val).extend(values.ravel().tolist())
    return tensor
