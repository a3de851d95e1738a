# gRPC on port 8443 of every address, for clients with a certificate. Use it in place of compose.tls.yaml.
# python serving/make_ssl_config.py ssl.config server.pem server.key clients-ca.pem
# MODEL_DIR=... SSL_CONFIG="$PWD/ssl.config" SSL_GROUP="$(id -g)" \
#   docker compose -f serving/compose.yaml -f serving/compose.remote.yaml up --build
services:
  model:
    command: ["--ssl_config_file=/run/ssl.config"]
    group_add:
      - "${SSL_GROUP:?set SSL_GROUP to the number of the group that may read SSL_CONFIG}"
    # The container does not start unless this file demands client certificates. start.sh passes it to the
    # server even if another compose file replaces `command`.
    environment:
      CLIENT_CERTIFICATES_IN: /run/ssl.config
    # Only gRPC gets TLS, so REST and the metrics stay on loopback.
    ports:
      - "8443:8500"
    volumes:
      - type: bind
        source: ${SSL_CONFIG:?set SSL_CONFIG to the absolute path of the file that make_ssl_config.py wrote}
        target: /run/ssl.config
        read_only: true
