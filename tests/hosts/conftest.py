import pytest

from tests.hosts.cluster import Cluster


@pytest.fixture(scope="module")
def _hosts(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("hosts")) as hosts:
        hosts.start()
        yield hosts


@pytest.fixture
def cluster(_hosts):
    _hosts.mend()
    return _hosts
