import uuid

import pytest


@pytest.fixture(scope="session")
def server():
    from release_tests import s3

    with s3.running() as store:
        yield store


@pytest.fixture
def proxy(server):
    server.proxy.reset_counts()
    return server.proxy


@pytest.fixture
def url(server):
    """An empty folder in the bucket."""
    return server.url(uuid.uuid4().hex)


@pytest.fixture
def impatient(monkeypatch):
    """Without their retries, the libraries give up at once."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
