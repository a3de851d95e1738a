"""Encoding and decoding of TensorFlow Serving's protobuf messages without importing TensorFlow.

The Python modules of tensorflow-serving-api import TensorFlow, which takes seconds.
So the message classes come from that package's descriptors, as serving/write_protoset.py writes them.
"""

from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from mammo_tf.serving.protocol import Outputs, to_array

SERVICE = "tensorflow.serving.PredictionService"
PROTOSET = resources.files("mammo_tf.serving").joinpath("prediction_service.protoset")
_POOL = descriptor_pool.DescriptorPool()
_FILES = descriptor_pb2.FileDescriptorSet.FromString(PROTOSET.read_bytes()).file
_MESSAGES = message_factory.GetMessages(_FILES, _POOL)
_DATA_TYPES = _POOL.FindEnumTypeByName("tensorflow.DataType")
# TensorFlow's name for each NumPy type, and the field that holds its values.
_TYPES = {
    "float32": ("DT_FLOAT", "float_val"),
    "int32": ("DT_INT32", "int_val"),
    "object": ("DT_STRING", "string_val"),
    "bool": ("DT_BOOL", "bool_val"),
}
_NUMPY_TYPES = {
    _DATA_TYPES.values_by_name[name].number: (dtype, field) for dtype, (name, field) in _TYPES.items()
}


def _get_message_class(name: str) -> Any:
    return _MESSAGES[f"tensorflow.serving.{name}"]


def encode_predict_request(
    name: str, signature: str, inputs: Mapping[str, Any], version: int | None = None
) -> bytes:
    """Return a serialized PredictRequest. With `version` None, it addresses the latest version."""
    request = _get_message_class("PredictRequest")(model_spec={"name": name, "signature_name": signature})
    if version is not None:
        request.model_spec.version.value = version
    for key, values in inputs.items():
        array, tensor = to_array(values), request.inputs[key]
        tensor.dtype, field = _TYPES[array.dtype.name]
        getattr(tensor, field).extend(array.ravel().tolist())
        for size in array.shape:
            tensor.tensor_shape.dim.add(size=size)
    return bytes(request.SerializeToString())


def decode_predict_response(response: bytes) -> Outputs:
    """Return the output arrays of the serialized PredictResponse `response`."""
    outputs = {}
    for key, tensor in _get_message_class("PredictResponse").FromString(response).outputs.items():
        (dtype, field), content = _NUMPY_TYPES[tensor.dtype], tensor.tensor_content
        values = np.frombuffer(content, dtype) if content else np.array(getattr(tensor, field), dtype)
        outputs[key] = values.reshape([dimension.size for dimension in tensor.tensor_shape.dim])
    return outputs


def encode_metadata_request(name: str) -> bytes:
    """Return a serialized GetModelMetadataRequest for the model `name`."""
    request = _get_message_class("GetModelMetadataRequest")(model_spec={"name": name})
    request.metadata_field.append("signature_def")
    return bytes(request.SerializeToString())


def decode_metadata_response(response: bytes) -> tuple[int | None, list[str]]:
    """Return the version and signature names in the serialized GetModelMetadataResponse `response`."""
    message = _get_message_class("GetModelMetadataResponse").FromString(response)
    signatures = _get_message_class("SignatureDefMap").FromString(message.metadata["signature_def"].value)
    version = message.model_spec.version.value if message.model_spec.HasField("version") else None
    return version, list(signatures.signature_def)
