#!/bin/sh
# Usage: serving/grpcurl.sh HOST:PORT MODEL_NAME IMAGE.png serving.protoset [PIXEL_SPACING_MM]
# Neither server has reflection, so write_protoset.py supplies the descriptors.
set -eu
test -r "$3"
no_proxy='*' NO_PROXY='*' grpcurl -plaintext -protoset "$4" -d @ "$1" tensorflow.serving.PredictionService/Predict <<JSON
{"model_spec": {"name": "$2"},
 "inputs": {
  "image": {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": 1}]},
            "string_val": ["$(base64 < "$3" | tr -d '\n')"]},
  "pixel_spacing_mm": {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 1}]}, "float_val": [${5:-0}]}}}
JSON
