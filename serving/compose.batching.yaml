# Only for clients that you trust: one bad image fails every request in its batch.
# MODEL_DIR=... docker compose -f serving/compose.yaml -f serving/compose.batching.yaml up --build
services:
  model:
    # Not `command`: Compose replaces that as a whole, which would drop the TLS flag of an earlier file.
    environment:
      BATCHING_FLAGS: --enable_batching=true --batching_parameters_file=/etc/batching.config
