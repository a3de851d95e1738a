"""Send a PNG file for prediction, using only tensorflow-serving-api.

Usage: python serving/client.py HOST:PORT MODEL_NAME IMAGE.png [PIXEL_SPACING_MM]
"""

import sys
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

address, name, image = sys.argv[1:4]
spacing_mm = float(sys.argv[4]) if len(sys.argv) > 4 else 0.0  # 0 is unknown
request = predict_pb2.PredictRequest()
request.model_spec.name = name
request.inputs["image"].CopyFrom(tf.make_tensor_proto([Path(image).read_bytes()]))
request.inputs["pixel_spacing_mm"].CopyFrom(tf.make_tensor_proto([spacing_mm]))

# Connect directly, so that patient data does not pass through an HTTP proxy.
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    outputs = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60).outputs
for label, probability in zip(outputs["classes"].string_val, outputs["probabilities"].float_val, strict=True):
    print(f"{label.decode()}\t{probability:.6f}")
