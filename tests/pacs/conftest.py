import pytest

from .harness import Pacs, Site


@pytest.fixture
def pacs():
    pacs = Pacs()
    yield pacs
    pacs.entity.shutdown()


@pytest.fixture
def site(pacs, tmp_path, capfd):
    """A running listener with a fake model, and its running destination."""
    site = Site(tmp_path / "spool", pacs, capfd)
    pacs.start()
    site.start()
    yield site
    site.stop()


@pytest.fixture(autouse=True)
def short_poll_interval(monkeypatch):
    """A server checks for shutdown once per poll interval, which is 0.5 s by default."""
    monkeypatch.setattr("socketserver.BaseServer.serve_forever.__defaults__", (0.01,))
    # pynetdicom collects garbage at every 60th poll, which at this rate would double the tests' CPU time.
    monkeypatch.setattr("pynetdicom.transport.AssociationServer.service_actions", lambda _: None)
