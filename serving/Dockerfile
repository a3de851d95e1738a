# "-gpu" for the GPU image.
ARG VARIANT=
# The same minor version as tensorflow and tensorflow-serving-api in pyproject.toml.
FROM tensorflow/serving:2.21.0${VARIANT}

COPY --chmod=644 models.config batching.config monitoring.config /etc/
COPY --chmod=755 start.sh /usr/local/bin/

# "nobody". The official image runs as root.
USER 65534:65534

# Batching is off because one bad image fails every request in its batch.
# The profiler is on by default, and would let any client trace the server.
ENTRYPOINT ["/usr/local/bin/start.sh", \
    "--port=8500", \
    "--rest_api_port=8501", \
    "--model_config_file=/etc/models.config", \
    "--monitoring_config_file=/etc/monitoring.config", \
    "--enable_batching=false", \
    "--enable_profiler=false"]
