# Orthanc and the listener beside TensorFlow Serving. docs/radiologists.md explains it.
# pip wheel --no-deps --wheel-dir serving PATH_OR_GIT_URL
# MODEL_DIR="$PWD/saved_models/NAME" ORTHANC_PASSWORD=CHOOSE_ONE \
#   docker compose -f serving/compose.yaml -f serving/compose.pacs.yaml up --build
services:
  orthanc:
    image: jodogne/orthanc:1.12.9
    entrypoint: [Orthanc, /etc/mammo/orthanc.json]
    environment:
      ORTHANC_PASSWORD: ${ORTHANC_PASSWORD:?set ORTHANC_PASSWORD to letters and digits, for the user admin}
    # Neither port is encrypted, so only this machine may reach them.
    ports:
      - "127.0.0.1:4242:4242"
      - "127.0.0.1:8042:8042"
    volumes:
      - ./orthanc:/etc/mammo:ro
      - archive:/var/lib/orthanc/db
    restart: unless-stopped
  listener:
    build:
      context: .
      dockerfile: listener.Dockerfile
    command:
      - --server=model:8500
      - --host=0.0.0.0
      - --allow=ORTHANC@orthanc
      - --send=ORTHANC@orthanc:4242
      - --spool=/spool
    volumes:
      - spool:/spool
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    restart: unless-stopped
volumes:
  archive:
  spool:
