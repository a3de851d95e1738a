#!/bin/sh
# Starts TensorFlow Serving. Its gRPC port also takes HandleReloadConfigRequest, with which any client can
# load or unload models, so a port beyond loopback must demand client certificates.
set -eu
if [ -n "${CLIENT_CERTIFICATES_IN:-}" ] && ! grep -qx 'client_verify: true' "$CLIENT_CERTIFICATES_IN"; then
  echo "Error: compose.remote.yaml needs client certificates. Give make_ssl_config.py a CLIENT_CA.pem." >&2
  exit 2
fi
# The last occurrence of a flag wins. BATCHING_FLAGS holds several flags, so it is not quoted.
exec tensorflow_model_server "$@" ${BATCHING_FLAGS:-} ${CLIENT_CERTIFICATES_IN:+"--ssl_config_file=$CLIENT_CERTIFICATES_IN"}
