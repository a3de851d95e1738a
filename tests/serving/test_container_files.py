import json
import os
import re
import shutil
import subprocess
from importlib.metadata import version

import pytest
import yaml
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from mammo_tf.cli import main
from mammo_tf.cli.arguments import parse_arguments
from mammo_tf.serving.protocol import DEFAULT_MODEL_NAME
from support import ROOT, needs_program, run_python

SERVING = ROOT / "serving"
[MODEL] = text_format.Parse(
    (SERVING / "models.config").read_text(), ModelServerConfig()
).model_config_list.config


def test_the_model_config_serves_the_clients_default_name():
    assert (MODEL.name, MODEL.model_platform) == (DEFAULT_MODEL_NAME, "tensorflow")


def test_the_image_is_pinned_to_our_tensorflow_and_locked_down():
    dockerfile = (SERVING / "Dockerfile").read_text()
    minor = re.search(r"FROM tensorflow/serving:(\d+\.\d+\.)\d+\$", dockerfile)[1]
    assert version("tensorflow").startswith(minor)
    assert version("tensorflow-serving-api").startswith(minor)
    assert re.search(r"^USER [1-9]", dockerfile, re.MULTILINE)
    assert {"--enable_profiler=false", "--enable_batching=false"} <= set(re.findall(r'"(--.*?)"', dockerfile))


@needs_program("docker-compose")
def test_compose_publishes_on_loopback_and_mounts_read_only(tmp_path):
    arguments = ["docker-compose", "-f", SERVING / "compose.yaml", "config"]
    resolved = subprocess.check_output(arguments, env=os.environ | {"MODEL_DIR": str(tmp_path)})
    service = yaml.safe_load(resolved)["services"]["model"]
    assert ["127.0.0.1" in str(port) for port in service["ports"]] == [True, True]
    [volume] = service["volumes"]
    assert (volume["source"], volume["target"], volume["read_only"]) == (str(tmp_path), MODEL.base_path, True)


@needs_program("docker-compose")
@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("tls", "--ssl_config_file"),
        ("remote", "CLIENT_CERTIFICATES_IN: /run/ssl.config"),
        ("gpu", "-gpu"),
        ("batching", "--enable_batching=true"),
    ],
)
def test_each_variant_adds_to_the_compose_file_and_only_remote_leaves_loopback(tmp_path, variant, expected):
    arguments = [
        "docker-compose",
        "-f",
        SERVING / "compose.yaml",
        "-f",
        SERVING / f"compose.{variant}.yaml",
        "config",
    ]
    environment = os.environ | {"MODEL_DIR": str(tmp_path), "SSL_CONFIG": str(tmp_path), "SSL_GROUP": "7"}
    resolved = subprocess.check_output(arguments, env=environment, text=True)
    assert expected in resolved
    ports = yaml.safe_load(resolved)["services"]["model"]["ports"]
    assert sum("127.0.0.1" not in str(port) for port in ports) == (variant == "remote")


@needs_program("docker-compose")
def test_the_pacs_services_use_each_others_ports_and_ae_titles(tmp_path):
    files = [f"--file={SERVING / name}" for name in ("compose.yaml", "compose.pacs.yaml")]
    environment = os.environ | {"MODEL_DIR": str(tmp_path), "ORTHANC_PASSWORD": "x"}
    resolved = subprocess.check_output(["docker-compose", *files, "config"], env=environment)
    services = yaml.safe_load(resolved)["services"]
    assert all("127.0.0.1" in str(port) for service in services.values() for port in service.get("ports", []))
    listen = parse_arguments(["listen", *services["listener"]["command"]])
    orthanc = json.loads((SERVING / "orthanc/orthanc.json").read_text())
    assert orthanc["DicomModalities"]["cad"] == [listen["ae_title"], "listener", listen["port"]]
    assert listen["send"] == f"{listen['allow'][0]}:{orthanc['DicomPort']}"
    assert listen["allow"] == [f"{orthanc['DicomAet']}@orthanc"]


def test_prometheus_scrapes_the_servers_metrics_path():
    [job] = yaml.safe_load((SERVING / "prometheus.yml").read_text())["scrape_configs"]
    assert f'path: "{job["metrics_path"]}"' in (SERVING / "monitoring.config").read_text()


@pytest.mark.parametrize(("authority", "status"), [([], 2), (["ca"], 0)])
def test_the_remote_container_starts_only_with_client_certificates(tmp_path, authority, status):
    for name in ("cert", "key", "ca"):
        (tmp_path / name).write_text("-----BEGIN\n")
    (tmp_path / "tensorflow_model_server").symlink_to(shutil.which("echo"))
    run_python(
        SERVING / "make_ssl_config.py", "ssl.config", "cert", "key", *authority, cwd=tmp_path, check=True
    )
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "CLIENT_CERTIFICATES_IN": tmp_path / "ssl.config",
    }
    result = subprocess.run(
        [SERVING / "start.sh", "--port=1"], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, "--port=1" in result.stdout) == (status, not status)


def test_one_command_writes_the_files_out_and_replaces_none_that_was_edited(tmp_path, capsys):
    arguments = ["serving-files", "--out", str(output_directory := tmp_path / "new/serving")]
    assert main(arguments) == main(arguments) == 0
    for name in ("Dockerfile", "compose.yaml", "start.sh", "orthanc/forward.lua"):
        assert (output_directory / name).read_bytes() == (SERVING / name).read_bytes()
    assert os.access(output_directory / "start.sh", os.X_OK)
    (output_directory / "compose.yaml").write_text("mine")
    assert (main(arguments), (output_directory / "compose.yaml").read_text()) == (2, "mine")
    assert "compose.yaml exists with other content" in capsys.readouterr().err
