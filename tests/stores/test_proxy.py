"""The proxy does what the other tests rely on."""

import socket
from concurrent.futures import ThreadPoolExecutor, wait

import fsspec
import pytest

pytestmark = pytest.mark.s3

CONTENT = bytes(range(256)) * 4096


@pytest.fixture
def client(server):
    return fsspec.filesystem("s3", skip_instance_cache=True)


def test_it_counts_each_direction(client, proxy, url):
    with proxy.slowed(20 * len(CONTENT)):
        client.pipe_file(url, CONTENT)
    assert proxy.uploaded == pytest.approx(len(CONTENT), rel=0.01)
    assert client.cat_file(url) == CONTENT
    assert proxy.downloaded == pytest.approx(len(CONTENT), rel=0.01)


def test_it_refuses_and_comes_back(client, proxy, url):
    client.pipe_file(url, b"kept")
    with proxy.refusing(), pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", proxy.port))
    assert client.cat_file(url) == b"kept"


def test_it_hangs_and_goes_on(server, client, proxy, url):
    with ThreadPoolExecutor() as threads:
        with proxy.hanging():
            upload = threads.submit(client.pipe_file, url, b"late")
            assert not wait([upload], timeout=0.5).done
            assert not server.direct.exists(url)
        upload.result()
    assert server.direct.cat_file(url) == b"late"


def test_it_cuts_a_transfer(client, proxy, url):
    with proxy.cutting(len(CONTENT) // 2, times=1):
        client.pipe_file(url, CONTENT)
    assert proxy.cuts == 1 and proxy.uploaded > 1.3 * len(CONTENT)
