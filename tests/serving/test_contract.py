"""The gRPC contract, in tensorflow-serving-api alone.

It runs against `serve`, or against the container at MAMMO_TF_SERVER=HOST:PORT with a model named mammo.
"""

import os
import struct

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

Code = grpc.StatusCode
MODEL_NAME = "mammo"
ROWS, COLUMNS = np.indices((200, 150))
PIXELS = (
    (np.hypot(ROWS - 100, COLUMNS) < 90) * np.random.default_rng(0).integers(90, 200, (200, 150))
).astype("u1")


def encode_png(pixels):
    return tf.io.encode_png(np.atleast_3d(pixels)).numpy()


PNG_INPUTS = {"image": [encode_png(PIXELS)], "pixel_spacing_mm": [0.0]}
RAW_INPUTS = {
    "pixels": [(PIXELS.astype("<u2") * 257).tobytes()],
    "shape": [[200, 150]],
    "pixel_spacing_mm": [0.0],
}


@pytest.fixture(scope="module")
def channel(request):
    with grpc.insecure_channel(
        os.environ.get("MAMMO_TF_SERVER") or request.getfixturevalue("server").address
    ) as grpc_channel:
        yield grpc_channel


def call_predict(channel, inputs, output_filter=(), **spec):
    tensors = {key: tf.make_tensor_proto(value) for key, value in inputs.items()}
    request = predict_pb2.PredictRequest(
        model_spec={"name": MODEL_NAME} | spec, inputs=tensors, output_filter=output_filter
    )
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 60)


def get_metadata(channel, name=MODEL_NAME, fields=("signature_def",)):
    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": name}, metadata_field=fields)
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).GetModelMetadata(request, 10)


def get_status(channel, name=MODEL_NAME):
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": name})
    return model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, 10)


def get_error_code(function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as error_info:
        function(*arguments, **options)
    return error_info.value.code()


def test_status_and_responses_name_the_same_version(channel):
    available, *_ = [
        entry for entry in get_status(channel).model_version_status if entry.state == entry.AVAILABLE
    ]
    spec = call_predict(channel, PNG_INPUTS, version={"value": available.version}).model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == (
        MODEL_NAME,
        available.version,
        "serving_default",
    )


def test_metadata_lists_both_signatures_with_a_batch_axis(channel):
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert get_metadata(channel).metadata["signature_def"].Unpack(signatures)
    for name, inputs in (("serving_default", PNG_INPUTS), ("raw", RAW_INPUTS)):
        signature = signatures.signature_def[name]
        assert set(signature.inputs) == set(inputs)
        assert set(signature.outputs) >= {"probabilities", "classes", "prediction", "found", "box"}
        tensors = [*signature.inputs.values(), *signature.outputs.values()]
        assert {tensor.tensor_shape.dim[0].size for tensor in tensors} == {-1}


def test_a_batch_of_different_sizes_equals_single_requests(channel):
    images = [encode_png(PIXELS), encode_png(PIXELS[20:, ::-1])]
    outputs = call_predict(channel, {"image": images, "pixel_spacing_mm": [0.0, 0.0]}).outputs
    expected = [
        call_predict(channel, PNG_INPUTS | {"image": [image]}).outputs["probabilities"].float_val
        for image in images
    ]
    np.testing.assert_allclose(tf.make_ndarray(outputs["probabilities"]), expected, atol=1e-4)
    np.testing.assert_allclose(np.sum(expected, axis=1), 1, atol=1e-5)
    assert (len(outputs["box"].int_val), len(outputs["found"].bool_val)) == (8, 2)
    assert set(outputs["prediction"].string_val) <= set(outputs["classes"].string_val)


@pytest.mark.parametrize(
    "pixels",
    [PIXELS, 255 - PIXELS, PIXELS.astype("u2") * 257, PIXELS.astype("u2") * 16, np.dstack([PIXELS] * 3)],
)
def test_any_png_of_an_image_equals_its_raw_pixels(channel, pixels):
    expected = call_predict(channel, RAW_INPUTS, signature_name="raw").outputs["probabilities"].float_val
    outputs = call_predict(channel, PNG_INPUTS | {"image": [encode_png(pixels)]}, ["probabilities"]).outputs
    assert list(outputs) == ["probabilities"]
    np.testing.assert_allclose(outputs["probabilities"].float_val, expected, atol=1e-4)


def test_status_codes(channel):
    assert get_error_code(call_predict, channel, PNG_INPUTS, name="absent") == Code.NOT_FOUND
    assert get_error_code(call_predict, channel, PNG_INPUTS, version={"value": 99999}) == Code.NOT_FOUND
    assert (
        get_error_code(get_metadata, channel, "absent")
        == get_error_code(get_status, channel, "absent")
        == Code.NOT_FOUND
    )
    assert (
        get_error_code(call_predict, channel, PNG_INPUTS, signature_name="absent") == Code.FAILED_PRECONDITION
    )
    assert (
        get_error_code(call_predict, channel, PNG_INPUTS, ["absent"])
        == get_error_code(get_metadata, channel, fields=())
        == Code.INVALID_ARGUMENT
    )


INVALID_INPUTS = {
    "missing input": {"image": PNG_INPUTS["image"]},
    "extra input": PNG_INPUTS | {"more": [1]},
    "wrong type": PNG_INPUTS | {"pixel_spacing_mm": [1]},
    "no batch axis": PNG_INPUTS | {"image": PNG_INPUTS["image"][0]},
    "lengths differ": PNG_INPUTS | {"pixel_spacing_mm": [0.0, 0.0]},
    "too many": {key: value * 65 for key, value in PNG_INPUTS.items()},
    "spacing in microns": PNG_INPUTS | {"pixel_spacing_mm": [70.0]},
    "spacing not a number": PNG_INPUTS | {"pixel_spacing_mm": [float("nan")]},
    "empty": PNG_INPUTS | {"image": [b""]},
    "jpeg": PNG_INPUTS | {"image": [tf.io.encode_jpeg(PIXELS[..., None]).numpy()]},
    "cut short": PNG_INPUTS | {"image": [encode_png(PIXELS)[:900]]},
    "claims to be huge": PNG_INPUTS
    | {"image": [encode_png(PIXELS)[:16] + struct.pack(">2I", 16000, 16000) + encode_png(PIXELS)[24:]]},
    "blank": PNG_INPUTS | {"image": [encode_png(0 * PIXELS)]},
    "colour": PNG_INPUTS | {"image": [encode_png(np.dstack([PIXELS, PIXELS, PIXELS // 2]))]},
    "not a mammogram": PNG_INPUTS
    | {"image": [encode_png(np.random.default_rng(0).integers(256, size=(200, 150), dtype="u1"))]},
    "raw of another size": RAW_INPUTS | {"shape": [[200, 151]]},
    "raw of negative size": RAW_INPUTS | {"shape": [[-200, -150]]},
}


@pytest.mark.parametrize("fault", INVALID_INPUTS)
def test_bad_input_is_an_invalid_argument(channel, fault):
    signature = "raw" if "pixels" in INVALID_INPUTS[fault] else ""
    assert (
        get_error_code(call_predict, channel, INVALID_INPUTS[fault], signature_name=signature)
        == Code.INVALID_ARGUMENT
    )
