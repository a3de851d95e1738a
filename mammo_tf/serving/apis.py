"""TensorFlow Serving's messages and services. They import TensorFlow, which must be configured first."""

from mammo_tf import framework  # noqa: F401

# isort: split
import tensorflow_serving.apis.model_service_pb2_grpc
import tensorflow_serving.apis.prediction_log_pb2
import tensorflow_serving.apis.prediction_service_pb2_grpc

apis = tensorflow_serving.apis
