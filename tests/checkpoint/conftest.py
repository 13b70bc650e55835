from contextlib import closing
from itertools import count

import pytest

from tests.support import s3

_numbers = count()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with (
        s3.minio(tmp_path_factory.mktemp("minio")) as (port, client),
        closing(s3.Proxy(port)) as proxy,
    ):
        yield proxy, client


@pytest.fixture
def proxy(server):
    server[0].reset()
    return server[0]


@pytest.fixture
def store(server, proxy):
    """An empty folder in a bucket, which this process reaches through the proxy."""
    with s3.configured(s3.environment(proxy.port)):
        yield s3.Folder(server[1], f"test{next(_numbers)}")
