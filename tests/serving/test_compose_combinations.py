"""No combination or order of the compose files starts a reachable server without client certificates."""

import functools
import itertools
import os
import subprocess

import pytest
import yaml

from support import ROOT, needs_program

SERVING = ROOT / "serving"
BASE_FILE = "compose.yaml"
MODEL_SERVICES = {
    path.name: yaml.safe_load(path.read_text())["services"].get("model", {})
    for path in sorted(SERVING.glob("compose*.yaml"))
}


def merge_model_service(file_names):
    """Merge as Compose does: replace `command`, update `environment` and append `ports`."""
    command, environment, ports = [], {}, []
    for service in map(MODEL_SERVICES.get, file_names):
        assert "entrypoint" not in service
        command = service.get("command", command)
        environment |= service.get("environment", {})
        ports += service.get("ports", [])
    return command, environment, ports


@pytest.fixture
def get_server_flags(tmp_path):
    """A function that runs start.sh with a mock server and returns the last value of each flag."""
    (tmp_path / "ssl.config").write_text("client_verify: true\n")
    (tmp_path / "tensorflow_model_server").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "tensorflow_model_server").chmod(0o755)

    @functools.cache
    def get_server_flags(command, environment_items):
        environment = {key: value.replace("/run/", "./") for key, value in environment_items}
        output = subprocess.check_output(
            [SERVING / "start.sh", "--enable_batching=false", *command],
            env=environment | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            cwd=tmp_path,
            text=True,
        )
        return dict(flag.split("=") for flag in output.replace("=./", "=/run/").splitlines())

    return get_server_flags


def test_every_combination_and_order_keeps_tls_and_batching(get_server_flags):
    for count in range(1, len(MODEL_SERVICES) + 1):
        for file_names in (
            permutation
            for permutation in itertools.permutations(MODEL_SERVICES, count)
            if BASE_FILE in permutation
        ):
            command, environment, ports = merge_model_service(file_names)
            flags = get_server_flags(tuple(command), frozenset(environment.items()))
            is_reachable = any(not port.startswith("127.0.0.1:") for port in ports)
            assert is_reachable == ("compose.remote.yaml" in file_names)
            assert is_reachable == (environment.get("CLIENT_CERTIFICATES_IN") == "/run/ssl.config")
            needs_tls = is_reachable or "compose.tls.yaml" in file_names
            assert (flags.get("--ssl_config_file") == "/run/ssl.config") == needs_tls, file_names
            assert (flags["--enable_batching"] == "true") == ("compose.batching.yaml" in file_names)


def test_custom_command_cannot_drop_client_certificates(get_server_flags):
    _, environment, _ = merge_model_service([BASE_FILE, "compose.remote.yaml"])
    flags = get_server_flags(("--ssl_config_file=",), frozenset(environment.items()))
    assert flags["--ssl_config_file"] == "/run/ssl.config"


@needs_program("docker-compose")
@pytest.mark.parametrize("step", [1, -1])
def test_merge_rules_match_docker_compose(tmp_path, step):
    file_names = [BASE_FILE, *sorted(MODEL_SERVICES.keys() - {BASE_FILE})[::step]]
    variables = {"MODEL_DIR": tmp_path, "SSL_CONFIG": tmp_path, "SSL_GROUP": "7", "ORTHANC_PASSWORD": "x"}
    arguments = ["docker-compose", *(f"--file={SERVING / name}" for name in file_names), "config"]
    service = yaml.safe_load(subprocess.check_output(arguments, env=os.environ | variables))["services"][
        "model"
    ]
    command, environment, ports = merge_model_service(file_names)
    assert (service["command"], service["environment"]) == (command, environment)
    assert len(service["ports"]) == len(ports)
