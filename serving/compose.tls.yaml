# TLS for gRPC, on loopback. compose.remote.yaml opens it to other machines.
# python serving/make_ssl_config.py ssl.config server.pem server.key [clients-ca.pem]
# MODEL_DIR=... SSL_CONFIG="$PWD/ssl.config" SSL_GROUP="$(id -g)" \
#   docker compose -f serving/compose.yaml -f serving/compose.tls.yaml up --build
services:
  model:
    command: ["--ssl_config_file=/run/ssl.config"]
    group_add:
      - "${SSL_GROUP:?set SSL_GROUP to the number of the group that may read SSL_CONFIG}"
    ports:
      - "127.0.0.1:8443:8500"
    volumes:
      - type: bind
        source: ${SSL_CONFIG:?set SSL_CONFIG to the absolute path of the file that make_ssl_config.py wrote}
        target: /run/ssl.config
        read_only: true
