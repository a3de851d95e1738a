import hashlib
import re
import tomllib

import pytest

from mammo_tf import InputError
from mammo_tf.models import weights
from mammo_tf.models.backbones import BACKBONES
from support import ROOT


@pytest.fixture
def requests(monkeypatch, tmp_path):
    """The repository and revision of each download from a mock hub."""
    requests = []

    def download(repository, file_name, *, revision):
        requests.append((repository, revision))
        (path := tmp_path / "abc123" / file_name).parent.mkdir(exist_ok=True)
        path.write_bytes(b"weights")
        return str(path)

    monkeypatch.setattr(weights, "hf_hub_download", download)
    return requests


def test_every_repository_that_the_project_names_is_pinned(requests):
    pipelines = [tomllib.loads(path.read_text()) for path in (ROOT / "pipelines").glob("*.toml")]
    sources = {pipeline.get("network", {}).get("weights", "imagenet") for pipeline in pipelines}
    sources |= {BACKBONES[name].repository for name in ("lesion-network", "densenet121", "alexnet")}
    for source in sources - weights.PINNED_CHECKSUMS.keys():
        weights.find_weights("densenet121", source)
    assert len({repository for repository, _ in requests}) >= 3
    assert all(re.fullmatch("[0-9a-f]{40}", revision) for _, revision in requests)


def test_file_with_another_checksum_is_rejected(requests, monkeypatch):
    checksum = hashlib.sha256(b"weights").hexdigest()
    with pytest.raises(InputError, match=f"is {checksum}, expected"):
        weights.find_weights("alexnet", "imagenet")
    monkeypatch.setitem(weights.PINNED_CHECKSUMS, BACKBONES["alexnet"].repository, checksum)
    assert weights.find_weights("alexnet", "imagenet").read_bytes() == b"weights"


def test_user_repository_takes_a_revision(requests, capsys):
    weights.find_weights("densenet121", "owner/name@v1.0")
    weights.find_weights("densenet121", "owner/name")
    assert requests == [("owner/name", "v1.0"), ("owner/name", None)]
    assert "network.weights=owner/name@abc123" in capsys.readouterr().err
