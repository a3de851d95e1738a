"""Run the commands of docs/tutorial.md and compare their output with the documented output."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from exams import find_free_port, wait_until
from support import ROOT

PORTS = ("8500", "4242", "11112")


def parse_steps(text):
    """Yield each command in `text` with its expected output lines."""
    for block in re.findall(r"```console\n(.*?)```", text, re.DOTALL):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *expected_lines = step.splitlines()
            yield command, expected_lines


def normalize_line(line):
    """Remove numbers, digests and table rules from `line`, because they differ between machines."""
    return " ".join(re.sub(r"[0-9a-f]{8,}|[\d.]+|[─━]+", " ", line).split())


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


def test_the_tutorials_commands_work_and_print_what_it_shows(tmp_path):
    text, ports = (ROOT / "docs/tutorial.md").read_text(), {port: str(find_free_port()) for port in PORTS}
    text = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: ports[port[0]], text)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MAMMO_TF_CACHE": str(tmp_path / "cache")}
    options = {"cwd": tmp_path, "env": environment, "stderr": subprocess.STDOUT}
    *command_steps, (last_command, _) = parse_steps(text)
    assert (len(command_steps), last_command) == (12, "kill $(jobs -p)")
    background = []
    try:
        for index, (command, expected_lines) in enumerate(command_steps):
            with (log := tmp_path / f"{index}.log").open("w") as output:
                if command.endswith("&"):
                    arguments = ["bash", "-c", f"exec {command[:-1]}"]
                    background.append(subprocess.Popen(arguments, stdout=output, **options))
                    wait_until(lambda: is_port_open(re.search(r"(?:--port|storescp) (\d+)", command)[1]))  # noqa: B023
                else:
                    if command == "ls pacs":
                        wait_until(lambda: len(list(tmp_path.glob("pacs/*"))) == 3)
                    result = subprocess.run(["bash", "-c", command], stdout=output, **options)
                    assert result.returncode == 0, log.read_text()
            expected = set(map(normalize_line, expected_lines)) - {""}
            wait_until(lambda: expected <= set(map(normalize_line, log.read_text().splitlines())), 5)  # noqa: B023
    finally:
        for process in background:
            process.terminate()
            process.wait()
