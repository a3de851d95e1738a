# It installs a wheel from this directory: pip wheel --no-deps --wheel-dir serving PATH_OR_GIT_URL
FROM python:3.11-slim

COPY mammo_tf-*.whl /wheel/
RUN pip install --no-cache-dir /wheel/*.whl && install -d -m 700 -o 65534 -g 65534 /spool

USER 65534:65534
ENV HOME=/tmp
ENTRYPOINT ["mammo-tf", "listen"]
