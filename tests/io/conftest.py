from types import SimpleNamespace

import pytest
from pyarrow import fs

from optworkers.io import storage


class FlatStore(fs.SubTreeFileSystem):
    """The local disk as Google Cloud Storage shows it: listings have no folders."""

    type_name = "gcs"

    def get_file_info(self, wanted):
        found = super().get_file_info(wanted)
        is_listing = isinstance(wanted, fs.FileSelector)
        return [entry for entry in found if entry.is_file] if is_listing else found


@pytest.fixture
def flat_store(monkeypatch):
    """Makes `flat:///PATH` a URI."""
    store = FlatStore("/", fs.LocalFileSystem())
    by_uri = SimpleNamespace(from_uri=lambda uri: (store, uri.removeprefix("flat:///")))
    monkeypatch.setattr(storage, "fs", SimpleNamespace(**vars(fs) | {"FileSystem": by_uri}))
