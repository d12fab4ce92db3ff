import pytest

from tests.engine import toy


@pytest.fixture(autouse=True)
def toy_kind():
    with toy.installed():
        yield


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
