import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from optworkers.errors import InputError
from optworkers.io import storage
from optworkers.runs.folder import RunFolder


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("s3://AKIA:se/cr+et@bucket/run", "s3://bucket/run"),
        ("at 's3://id:secret@bucket?region=eu': no", "at 's3://bucket?region=eu': no"),
        ("abfs://box@account.net/a?sv=1&sig=abc", "abfs://box@account.net/a?sv=1&sig=***"),
        ("s3://b/a?endpoint_override=host:9000", "s3://b/a?endpoint_override=host:9000"),
        ("/data/what?key=1/rows.csv", "/data/what?key=1/rows.csv"),
        ("s3://b/my run?secret_key=abc", "s3://b/my run?secret_key=***"),
        ("/data/me@home/rows.parquet", "/data/me@home/rows.parquet"),
    ],
)
def test_credentials_are_removed_and_nothing_else(text, clean):
    assert storage.without_credentials(text) == clean


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(TypeError):
        storage.write_whole(fs.LocalFileSystem(), str(tmp_path / "file"), None, str(tmp_path))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(OSError("NETWORK_CONNECTION"), 3), (OSError("ACCESS_DENIED"), 1), (FileNotFoundError(), 1)],
)
def test_only_a_passing_failure_of_a_remote_store_is_waited_out(monkeypatch, error, attempts):
    monkeypatch.setattr(storage.time, "sleep", lambda _: None)
    errors = [ZeroDivisionError(), error, error]

    def fail():
        raise errors.pop()

    remote = fs.SubTreeFileSystem("/", fs.LocalFileSystem())
    with pytest.raises((OSError, ZeroDivisionError)):
        storage.patiently(remote, fail)
    assert 3 - len(errors) == attempts


def test_on_azure_a_file_is_never_opened_for_writing_in_place(tmp_path):
    class Azure(fs.SubTreeFileSystem):
        type_name, move = "abfs", None

        def open_output_stream(self, path, **options):
            stream = super().open_output_stream(path, **options)
            assert (tmp_path / "file").read_text() == "old"
            return stream

    (tmp_path / "file").write_text("old")
    storage.write_whole(Azure(str(tmp_path), fs.LocalFileSystem()), "file", b"new", ".")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "new"}


def test_foreign_files_are_seen_on_a_store_that_lists_no_folders(tmp_path, flat_store):
    folder = RunFolder(f"flat://{tmp_path}")
    for name in (".work/drivers/a.json", "demo-job/job.toml", "photos/2024/a.jpg"):
        folder.refuse_if_foreign()
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="such as photos"):
        folder.refuse_if_foreign()


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "none"])
@pytest.mark.parametrize("at", [4, 30])
def test_damaged_parquet_is_no_outage(tmp_path, compression, at):
    file = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"x": [1, 2] * 500}), file, compression=compression)
    file.write_bytes(file.read_bytes()[:at] + b"\xff" * 40 + file.read_bytes()[at + 40 :])
    with pytest.raises(OSError) as failure:
        pq.ParquetFile(file).read()
    assert not storage.may_pass(failure.value)
