# MODEL_DIR="$PWD/saved_models/NAME" docker compose -f serving/compose.yaml up --build
services:
  model:
    build: .
    # The server has no authentication, so only this machine may reach it.
    ports:
      - "127.0.0.1:8500:8500"
      - "127.0.0.1:8501:8501"
    volumes:
      - type: bind
        source: ${MODEL_DIR:?set MODEL_DIR to the absolute path of the directory that holds the numbered versions}
        target: /models/mammo
        read_only: true
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    restart: unless-stopped
