#!/bin/sh
# Usage: serving/rest.sh HOST:8501 MODEL_NAME IMAGE.png [PIXEL_SPACING_MM]
# For the container only: `mammo-tf serve` has no REST.
set -eu
test -r "$3"
curl --silent --show-error --fail-with-body --noproxy '*' --data-binary @- "http://$1/v1/models/$2:predict" <<JSON
{"instances": [{"image": {"b64": "$(base64 < "$3" | tr -d '\n')"}, "pixel_spacing_mm": ${4:-0}}]}
JSON
